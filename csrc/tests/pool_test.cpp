// The thread pool alone, for ThreadSanitizer: tasks write plain memory that the caller then reads.
#include "pool.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>

namespace {

void check(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "failed: %s\n", what);
  std::exit(1);
}

}  // namespace

int main() {
  for (const int threads : {1, 2, 3, 8}) {
    rowmill::Pool pool(threads);
    std::vector<int> runs(64), by_thread(threads);
    int total = 0;
    for (int round = 0; round < 3000; ++round) {
      const int tasks = round % 65;
      std::fill(runs.begin(), runs.end(), 0);
      if (round % 100 == 0)
        std::this_thread::sleep_for(std::chrono::milliseconds(3));  // they sleep
      pool.run(tasks, [&](int task, int thread) {
        if (round % 100 == 0) std::this_thread::sleep_for(std::chrono::microseconds(200));
        ++runs[task];
        ++by_thread[thread];
      });
      for (int task = 0; task < 64; ++task)
        check(runs[task] == (task < tasks), "each task runs once");
      total += tasks;
    }
    check(threads == 1 || by_thread[0] < total, "the workers take tasks");
  }
  for (int round = 0; round < 200; ++round) rowmill::Pool(4).run(round % 3, [](int, int) {});
  std::puts("pool: ok");
}
