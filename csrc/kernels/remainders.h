// Two more bits for the weights of an output head, read only for a row's likeliest tokens.
//
// The head's rounding is a third of a small model's KL divergence, and nearly all of that is in
// the few tokens that have the probability.
#pragma once

#include "kernels/bytes.h"

namespace rowmill {
namespace {

#if defined(ROWMILL_BYTES)

constexpr float kUnlikely = 7;  // a logit this far below the largest has a thousandth of its mass

inline float remainder_of(const Product& product, int row, int column) {
  const Matrix& matrix = *product.matrix;
  const int padded = row_floats(matrix.inputs), rows = product.x.rows;
  const auto* codes = reinterpret_cast<const uint8_t*>(matrix.remainders) +
                      static_cast<size_t>(column) * (padded / 4);
  const char* group = matrix.blocks + column / kColumns * matrix.block_bytes;
  const RowScale* scales = row_scales(matrix, product.x) + row;
  const Word* words = product.x.words + static_cast<size_t>(row) * kByteWords;
  float total = 0;
  for (int first = 0; first < padded; first += matrix.group) {
    const auto* x = reinterpret_cast<const int8_t*>(words);
    int32_t sum = 0;
    for (int at = 0; at < smaller(matrix.group, padded - first); at += kRotation, codes += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) {
        const auto term = [&](int part) {
          return x[at + part * kLanes + lane] * (2 * (codes[lane] >> 2 * part & 3) - 3);
        };
        sum += static_cast<int16_t>(term(0) + term(1) + term(2) + term(3));
      }
    }
    total += sum * scales->scale * reinterpret_cast<const float*>(group)[column % kColumns];
    group += kColumns * (sizeof(float) + matrix.group);
    words += static_cast<size_t>(rows) * kByteWords;
    scales += rows;
  }
  return total * product.x.scales[row] * (1.0f / 8);
}

// The least of the lanes' largest logits is reached by the top 16 at least, and by 54 on average.
inline float least_likely(const float* logits, int count) {
  F tops[2] = {splat(-kInfinity), splat(-kInfinity)};
  for (int at = 0; at + 2 * kLanes <= count; at += 2 * kLanes) {
    tops[0] = max(tops[0], load(logits + at));
    tops[1] = max(tops[1], load(logits + at + kLanes));
  }
  const F top = max(tops[0], tops[1]);
  const float lowest = -max_of(sub(splat(0), top)), unlikely = max_of(top) - kUnlikely;
  return lowest > unlikely ? lowest : unlikely;
}

void sharpen(const Product& product, int row, int outputs) {
  constexpr int kStretch = 8 * kLanes, kAtOnce = 64;
  const Matrix& matrix = *product.matrix;
  const size_t bytes = row_floats(matrix.inputs) / 4;
  float* const logits = product.out + row * product.out_stride;
  const float least = least_likely(logits, outputs);
  int found[kAtOnce + kStretch], count = 0;
  for (int first = 0; first < outputs; first += kStretch) {
    const bool last = first + kStretch >= outputs;
    F top = load(logits + first);
    ROWMILL_UNROLL for (int at = kLanes; at < kStretch; at += kLanes) {
      if (!last) top = max(top, load(logits + first + at));
    }
    if (!last && !(max_of(top) >= least)) continue;
    for (int column = first; column < smaller(first + kStretch, outputs); ++column) {
      if (!(logits[column] >= least)) continue;
      found[count++] = column;
      for (size_t at = 0; at < bytes; at += 64) {
        prefetch<Level::second>(address_of(matrix.remainders) + column * bytes + at);
      }
    }
    if (!last && count < kAtOnce) continue;
    for (; count > 0; --count) {
      logits[found[count - 1]] += remainder_of(product, row, found[count - 1]);
    }
  }
}

#endif

}  // namespace
}  // namespace rowmill
