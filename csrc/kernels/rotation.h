// A Hadamard matrix, which spreads a few large values over a run of 64 before they get 8 bits.
#pragma once

#include "kernels/math.h"

namespace rowmill {
namespace {

#if defined(ROWMILL_BYTES)

constexpr int kRunVectors = kRotation / kLanes;

template <int Distance>
ROWMILL_INLINE F butterfly(F x) {
  static constexpr float kSigns[4][kLanes] = {
      {1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1},
      {1, 1, -1, -1, 1, 1, -1, -1, 1, 1, -1, -1, 1, 1, -1, -1},
      {1, 1, 1, 1, -1, -1, -1, -1, 1, 1, 1, 1, -1, -1, -1, -1},
      {1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1, -1, -1, -1, -1, -1}};
  return mul_add(x, load(kSigns[Distance == 8 ? 3 : Distance / 2]), swapped<Distance>(x));
}

// Sylvester's matrix of order 64, whose entries are 1 and -1. Applied twice, it multiplies by 64.
ROWMILL_INLINE void rotate(F* x) {
  const F a = add(x[0], x[1]), b = sub(x[0], x[1]), c = add(x[2], x[3]), d = sub(x[2], x[3]);
  const F across[kRunVectors] = {add(a, c), add(b, d), sub(a, c), sub(b, d)};
  ROWMILL_UNROLL for (int index = 0; index < kRunVectors; ++index) {
    x[index] = butterfly<8>(butterfly<4>(butterfly<2>(butterfly<1>(across[index]))));
  }
}

// Flips signs first, or what a run's values have in common would land in one place.
// A dot product of two vectors that went through this is 64 times what it was.
ROWMILL_INLINE void scramble(float* x, int count) {
  static constexpr float kSigns[kRotation] = {
      -1, 1,  -1, 1,  -1, 1,  1,  1,  1,  1,  -1, -1, -1, -1, -1, 1,  1,  -1, 1,  -1, 1, 1,
      -1, 1,  -1, -1, -1, 1,  -1, -1, 1,  1,  -1, 1,  1,  -1, -1, -1, 1,  -1, -1, 1,  1, -1,
      -1, -1, -1, 1,  -1, -1, -1, 1,  -1, -1, 1,  1,  1,  -1, -1, -1, -1, 1,  1,  -1};
  for (int at = 0; at < count; at += kRotation) {
    F run[kRunVectors];
    ROWMILL_UNROLL for (int index = 0; index < kRunVectors; ++index) {
      run[index] = mul(load(x + at + index * kLanes), load(kSigns + index * kLanes));
    }
    rotate(run);
    ROWMILL_UNROLL for (int index = 0; index < kRunVectors; ++index) {
      store(x + at + index * kLanes, run[index]);
    }
  }
}

#endif

}  // namespace
}  // namespace rowmill
