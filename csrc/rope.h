// The cosines and sines of each of a network's RoPEs, worked out once a step for each token.
#pragma once

#include <vector>

namespace rowmill {

struct Rope {
  std::vector<float> frequencies;
  std::vector<float> long_frequencies;  // for LongRoPE's long sequences; otherwise the same
  float gain;
};

class Ropes {
 public:
  int add(const Rope& rope);  // returns where it starts in a token's floats; equal ones share them
  int floats() const { return floats_; }
  void fill(int position, bool is_long, float* out) const;

 private:
  std::vector<Rope> ropes_;
  int floats_ = 0;
};

}  // namespace rowmill
