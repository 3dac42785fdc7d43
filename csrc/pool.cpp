#include "pool.h"

#include <chrono>

#if defined(ROWMILL_X86)
#include <xmmintrin.h>
#endif

namespace rowmill {
namespace {

constexpr int kSpinsBeforeYielding = 256;
// Longer than the gap between two steps. Waking a sleeping core costs about a tenth of this.
constexpr std::chrono::microseconds kPatience{1000};

void pause() {
#if defined(ROWMILL_X86)
  _mm_pause();
#elif defined(ROWMILL_NEON) && defined(__GNUC__)
  asm volatile("yield");
#endif
}

// On x86, a subnormal number costs a hundred cycles, and softmax makes many. Every task runs in
// the same mode, whatever another library has set for the calling thread.
class FloatMode {
#if defined(ROWMILL_X86)
 public:
  FloatMode() : before_(_mm_getcsr()) { _mm_setcsr(kNearestAndFlushToZero); }
  ~FloatMode() { _mm_setcsr(before_); }

 private:
  static constexpr unsigned kNearestAndFlushToZero = 0x9FC0;
  unsigned before_;
#endif
};

}  // namespace

Pool::Pool(int threads) : stretches_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread)
      workers_.emplace_back(&Pool::work, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  {
    const std::lock_guard<std::mutex> lock(mutex_);
    stopping_ = true;
    ++round_;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void Pool::run(int tasks, const void* body, Call call) {
  [[maybe_unused]] const FloatMode mode;
  if (tasks <= 1 || workers_.empty()) {
    for (int task = 0; task < tasks; ++task) call(body, task, 0);
    return;
  }
  const auto began = std::chrono::steady_clock::now();
  body_ = body;
  call_ = call;
  unfinished_.store(tasks, std::memory_order_relaxed);
  const uint64_t count = stretches_.size();
  for (uint64_t thread = 0; thread < count; ++thread) {
    const uint64_t next = tasks * thread / count, end = tasks * (thread + 1) / count;
    stretches_[thread].left.store(end << 32 | next, std::memory_order_release);
  }
  ++round_;
  if (sleepers_ > 0) {
    {
      const std::lock_guard<std::mutex> lock(mutex_);
    }  // a sleeper is now inside its wait
    wake_.notify_all();
  }
  drain(0);
  for (int spins = 0; unfinished_.load(std::memory_order_acquire) > 0; ++spins) {
    spins < kSpinsBeforeYielding ? pause() : std::this_thread::yield();
  }
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - began;
  ++sharing_.barriers;
  sharing_.seconds += taken.count();
  sharing_.thin += tasks < threads();
}

void Pool::drain(int thread) {
  int finished = 0;
  for (int turn = 0; turn < threads(); ++turn) {
    std::atomic<uint64_t>& left = stretches_[(thread + turn) % threads()].left;
    uint64_t seen = left.load(std::memory_order_relaxed);
    while (static_cast<uint32_t>(seen) < (seen >> 32)) {
      const uint64_t rest = turn == 0 ? seen + 1 : seen - (uint64_t{1} << 32);
      if (left.compare_exchange_weak(seen, rest, std::memory_order_acquire)) {
        call_(body_, static_cast<uint32_t>(turn == 0 ? seen : rest >> 32), thread);
        ++finished;
        seen = rest;
      }
    }
  }
  if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void Pool::work(int thread) {
  [[maybe_unused]] const FloatMode mode;
  for (uint64_t seen = 0; !stopping_; drain(thread)) {
    for (int spins = 0; spins < kSpinsBeforeYielding && round_ == seen; ++spins) pause();
    if (round_ == seen) {
      const auto deadline = std::chrono::steady_clock::now() + kPatience;
      while (round_ == seen && std::chrono::steady_clock::now() < deadline)
        std::this_thread::yield();
    }
    if (round_ == seen) {
      std::unique_lock<std::mutex> lock(mutex_);
      ++sleepers_;
      wake_.wait(lock, [&] { return round_ != seen; });
      --sleepers_;
    }
    seen = round_;
  }
}

}  // namespace rowmill
