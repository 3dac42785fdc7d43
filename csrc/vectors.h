// What all the kernels have in common.
#pragma once

#include <cstddef>
#include <cstdint>

namespace rowmill {

constexpr int kLanes = 16;       // a vector, on every instruction set; also the tokens in a page
constexpr int kChunkRows = 192;  // most rows in one call of `multiply` or `attend`

// Static, since a copy compiled for one instruction set must not be linked into another's code.
static constexpr int divide_up(int n, int by) { return (n + by - 1) / by; }
static constexpr int round_up(int n, int to) { return divide_up(n, to) * to; }

// What one multiply-add takes from each side: four int8, two int16, or one float.
struct Word {
  unsigned char bytes[4];
};

struct Norm {
  const float* gain;  // padded with zeros to a multiple of 32; null for no norm
  const float* bias;  // likewise; null for RMSNorm
  float eps;
};

}  // namespace rowmill
