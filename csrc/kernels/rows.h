// One row at a time: norms, activations, and rounding to int16.
#pragma once

#include "kernels/arithmetic.h"

namespace rowmill {
namespace {

// Writes norm(x), or x, padded with zeros to a multiple of 32.
inline void normalise(const float* x, int size, const Norm& norm, float* out) {
  const int padded = round_up(size, 32);
  if (padded != size) {
    memcpy(out, x, size * sizeof(float));
    memset(out + size, 0, (padded - size) * sizeof(float));
    x = out;
  }
  if (!norm.gain) {
    for (int at = 0; at < padded; at += kLanes) store(out + at, load(x + at));
    return;
  }
  if (norm.bias) {
    F sums[2] = {splat(0), splat(0)};
    for (int at = 0; at < padded; at += 2 * kLanes) {
      ROWMILL_UNROLL for (int half = 0; half < 2; ++half) {
        sums[half] = add(sums[half], load(x + at + half * kLanes));
      }
    }
    const F mean = splat(sum_of(add(sums[0], sums[1])) / static_cast<float>(size));
    for (int at = 0; at < padded; at += kLanes) store(out + at, sub(load(x + at), mean));
    memset(out + size, 0, (padded - size) * sizeof(float));
    x = out;
  }
  F squares[2] = {splat(0), splat(0)};
  for (int at = 0; at < padded; at += 2 * kLanes) {
    ROWMILL_UNROLL for (int half = 0; half < 2; ++half) {
      const F value = load(x + at + half * kLanes);
      squares[half] = mul_add(value, value, squares[half]);
    }
  }
  const float mean_square = sum_of(add(squares[0], squares[1])) / static_cast<float>(size);
  const F factor = splat(1 / sqrtf(mean_square + norm.eps));
  const float *const gain = norm.gain, *const bias = norm.bias;
  for (int at = 0; at < padded; at += kLanes) {
    const F y = mul(mul(load(x + at), factor), load(gain + at));
    store(out + at, bias ? add(y, load(bias + at)) : y);
  }
}

void silu_row(const float* x, int count, float* out) {
  for (int at = 0; at < count; at += kLanes) store(out + at, silu(load(x + at)));
}

void soft_cap_row(float* x, int count, float shift, float limit) {
  for (int at = 0; at < count; at += kLanes) {
    store(x + at, soft_cap(add(load(x + at), splat(shift)), limit));
  }
}

struct Extent {
  float largest;  // magnitude; NaN if any value is not finite
  float length;
};

ROWMILL_INLINE Extent extent(const float* x, int padded) {
  F top[2] = {splat(0), splat(0)}, squares[2] = {splat(0), splat(0)};
  for (int at = 0; at < padded; at += 2 * kLanes) {
    ROWMILL_UNROLL for (int half = 0; half < 2; ++half) {
      const F value = load(x + at + half * kLanes);
      top[half] = max(top[half], magnitude(value));
      squares[half] = mul_add(value, value, squares[half]);
    }
  }
  const float length = sqrtf(sum_of(add(squares[0], squares[1])));
  return {max_of(max(top[0], top[1])) + length * 0, length};
}

// Keeps NaN, and keeps a reciprocal finite.
ROWMILL_INLINE float not_tiny(float scale) { return scale < 1e-20f ? 1e-20f : scale; }

template <class A>
ROWMILL_INLINE void put_scaled(Word* words, const float* x, int count, float factor) {
  const F by = splat(factor);
  for (int at = 0; at < count; at += 2 * kLanes) {
    A::put(words + at / A::per_word, mul(load(x + at), by), mul(load(x + at + kLanes), by));
  }
}

template <class A>
void prepare(const Matrix& matrix, const Norm& norm, const float* x, size_t stride,
             const Operand& operand, int row, float* scratch) {
  const int padded = round_up(matrix.inputs, 32);
  const uintptr_t next = address_of(x) + stride * sizeof(float);
  if (norm.gain || padded != matrix.inputs) {
    normalise(x, matrix.inputs, norm, scratch);
    x = scratch;
  }
  if (const float* balance = matrix.balance) {
    for (int at = 0; at < padded; at += kLanes) {
      prefetch<Level::second>(next + at * sizeof(float));
      store(scratch + at, mul(load(x + at), load(balance + at)));
    }
    x = scratch;
  }
  const float scale = A::rounds ? not_tiny(extent(x, padded).largest / 32767) : 1;
  operand.scales[row] = scale;
  Word* words = operand.words + static_cast<size_t>(row) * kGroupWords;
  for (int at = 0; at < padded; at += matrix.group) {
    for (int word = 0; word < matrix.group / A::per_word; word += kLanes) {
      prefetch<Level::second>(address_of(words) + (kGroupWords + word) * sizeof(Word));
    }
    put_scaled<A>(words, x + at, smaller(matrix.group, padded - at), 1 / scale);
    words += static_cast<size_t>(operand.rows) * kGroupWords;
  }
}

}  // namespace
}  // namespace rowmill
