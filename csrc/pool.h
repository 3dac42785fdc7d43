// Persistent threads that share out numbered tasks.
#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace rowmill {

// Grains for `Pool::each`: for one pass over a row, and for the heavier work on a token.
constexpr int kRowsWorthATask = 8, kTokensWorthATask = 4;

struct Part {
  int first, count;
};

inline Part part_of(int items, int64_t index, int parts) {
  const auto first = static_cast<int>(items * index / parts);
  return {first, static_cast<int>(items * (index + 1) / parts) - first};
}

// Of the calls that had several tasks, each of which ends in a barrier.
struct Sharing {
  int64_t barriers = 0;
  int64_t thin = 0;  // those with fewer tasks than threads
  double seconds = 0;
};

// Each thread starts on its own stretch of the tasks, so that it streams neighbouring memory, and
// then takes from the far end of the others'. The caller is thread 0. It waits for tasks and never
// for threads, so one that the system has not scheduled holds nothing up.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return static_cast<int>(stretches_.size()); }

  const Sharing& sharing() const { return sharing_; }

  // Calls body(task, thread) for each task. It must not throw. One caller at a time.
  template <class Body>
  void run(int tasks, const Body& body) {
    run(tasks, &body, [](const void* erased, int task, int thread) {
      (*static_cast<const Body*>(erased))(task, thread);
    });
  }

  // Calls body(item, thread) for each item: `grain` of them to a task, or down to a quarter of that
  // where there are items for several tasks, but not for every thread.
  template <class Body>
  void each(int items, int grain, const Body& body) {
    if (items > grain) grain = std::clamp(items / threads(), (grain + 3) / 4, grain);
    run((items + grain - 1) / grain, [&](int task, int thread) {
      for (int item = task * grain; item < items && item < (task + 1) * grain; ++item) {
        body(item, thread);
      }
    });
  }

 private:
  using Call = void (*)(const void* body, int task, int thread);

  struct alignas(128) Stretch {
    std::atomic<uint64_t> left{0};  // the end in the high half, and the next task in the low
  };

  void run(int tasks, const void* body, Call call);
  void drain(int thread);
  void work(int thread);
  void stop();

  std::vector<Stretch> stretches_;
  std::vector<std::thread> workers_;
  alignas(128) std::atomic<uint64_t> round_{0};
  const void* body_ = nullptr;  // these two are read only by a thread that holds a task
  Call call_ = nullptr;
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<int> unfinished_{0};
  alignas(128) std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
  alignas(128) Sharing sharing_;
};

}  // namespace rowmill
