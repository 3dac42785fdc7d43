// The machine's limits: its peak of multiply-adds, and its memory's bandwidth.
#pragma once

#include <chrono>

#include "binding/weights.h"
#include "dispatch.h"

namespace rowmill {

// The best of `rounds` rates, in what `work` returns a second.
template <class Work>
double best_rate(int threads, int rounds, const Work& work) {
  const nb::gil_scoped_release unlocked;
  Pool pool(threads);
  double best = 0;
  for (int round = 0; round < rounds; ++round) {
    const auto start = std::chrono::steady_clock::now();
    const double amount = work(pool);
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    best = std::max(best, amount / taken.count());
  }
  return best;
}

inline double peak_ops_per_second(const std::string& isa, const std::string& format, int threads) {
  const Products& products = products_for(kernels_named(isa), to_format(format));
  if (!products.spin) throw std::invalid_argument(isa + " has no " + format);
  return best_rate(threads, 5, [&](Pool& pool) {
    std::vector<double> operations(64 * threads);
    pool.run(64 * threads, [&](int task, int) {
      float sink[2 * kLanes] = {};
      operations[task] = products.spin(1 << 16, sink);
    });
    return operations[0] * static_cast<double>(operations.size());
  });
}

inline double bytes_per_second(const std::string& isa, int threads, size_t bytes) {
  constexpr size_t kFloats = 1 << 18;  // in a task
  const Kernels& kernels = kernels_named(isa);
  const int tasks = static_cast<int>(bytes / sizeof(float) / kFloats) + 1;
  Buffer memory;
  float* data = memory.reserve<float>(tasks * kFloats);
  std::fill_n(data, tasks * kFloats, 1.0f);
  std::vector<float> found(tasks);
  return best_rate(threads, 4, [&](Pool& pool) {
    pool.run(tasks,
             [&](int task, int) { found[task] = kernels.read(data + task * kFloats, kFloats); });
    return static_cast<double>(tasks * kFloats * sizeof(float));
  });
}

}  // namespace rowmill
