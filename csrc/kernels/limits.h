// Loops that do nothing but reach one of the machine's limits, so that it can be measured.
#pragma once

#include "kernels/arithmetic.h"

namespace rowmill {
namespace {

template <class A>
double spin(int rounds, float* sink) {
  constexpr int kSums = kTileRows * kTilePanels;
  const Word* words = reinterpret_cast<const Word*>(sink);
  const auto right = A::right(words);
  const auto left = A::left(words);
  typename A::Sums sums[kSums];
  ROWMILL_UNROLL for (int half = 0; half < kTilePanels; ++half) {
    ROWMILL_UNROLL for (int row = 0; row < kTileRows; ++row) {  // distinct, so that none is merged
      sums[half * kTileRows + row] =
          A::step(A::zero(), right, A::left(words + half * kTileRows + row));
    }
  }
  for (int round = 0; round < rounds; ++round) {
    ROWMILL_UNROLL for (int half = 0; half < kTilePanels; ++half) {
      ROWMILL_UNROLL for (int row = 0; row < kTileRows; ++row) {
        sums[half * kTileRows + row] = A::step(sums[half * kTileRows + row], right, left);
      }
    }
  }
  F all = splat(0);
  ROWMILL_UNROLL for (int half = 0; half < kTilePanels; ++half) {
    ROWMILL_UNROLL for (int row = 0; row < kTileRows; ++row) {
      all = add(all, A::result(sums[half * kTileRows + row]));
    }
  }
  store(sink, all);
  return 2.0 * rounds * kSums * kLanes * A::per_word;
}

float read(const float* data, size_t count) {
  F top = splat(0);
  for (size_t at = 0; at < count; at += kLanes) {
    prefetch<Level::second>(address_of(data + at) + 8192);
    top = max(top, load(data + at));
  }
  return max_of(top);
}

}  // namespace
}  // namespace rowmill
