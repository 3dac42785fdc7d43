// Where a step's time goes. Reading the clock costs about 20 ns, so it is always on.
#pragma once

#include <chrono>

namespace rowmill {

struct Seconds {
  double embedding = 0;
  double rounding = 0;  // norms, and a product's inputs to integers
  double matmul = 0;    // with activations and residuals
  double caching = 0;   // RoPE, and keys and values to their pages
  double attention = 0;
  double routing = 0;  // choosing experts, and adding up their results
  double recurrence = 0;
  double head = 0;
  double sampling = 0;
};

// Adds its lifetime to `seconds`.
class Timed {
 public:
  explicit Timed(double& seconds) : seconds_(seconds) {}
  ~Timed() { seconds_ += std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  double& seconds_;
  Clock::time_point start_ = Clock::now();
};

}  // namespace rowmill
