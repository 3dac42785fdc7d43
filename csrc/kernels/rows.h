// One row at a time: norms, and rounding to int16.
#pragma once

#include "kernels/math.h"

namespace rowmill {
namespace {

// The vector at x[at], with zeros from x[size] on.
ROWMILL_INLINE F load_within(const float* x, int at, int size) {
  if (at + kLanes <= size) return load(x + at);
  float tail[kLanes] = {};
  if (at < size) memcpy(tail, x + at, (size - at) * sizeof(float));
  return load(tail);
}

// Writes norm(x), or x, padded with zeros to a multiple of 32.
void normalise(const float* x, int size, const Norm& norm, float* out) {
  const int padded = round_up(size, 32);
  if (!norm.gain) {
    for (int at = 0; at < padded; at += kLanes) store(out + at, load_within(x, at, size));
    return;
  }
  F mean = splat(0), squares = splat(0);
  if (norm.bias) {
    for (int at = 0; at < size; at += kLanes) mean = add(mean, load_within(x, at, size));
    mean = splat(sum_of(mean) / static_cast<float>(size));
  }
  for (int at = 0; at < padded; at += kLanes) {
    F centred = sub(load_within(x, at, size), mean);
    if (at + kLanes > size) centred = first_lanes(larger(size - at, 0), centred, splat(0));
    squares = mul_add(centred, centred, squares);
    store(out + at, centred);
  }
  const F factor = splat(1 / sqrtf(sum_of(squares) / static_cast<float>(size) + norm.eps));
  for (int at = 0; at < padded; at += kLanes) {
    const F y = mul(mul(load(out + at), factor), load(norm.gain + at));
    store(out + at, norm.bias ? add(y, load(norm.bias + at)) : y);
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
void prepare(const Matrix& matrix, const Norm& norm, const float* x, const Operand& operand,
             int row, float* scratch) {
  const int padded = round_up(matrix.inputs, 32);
  if (norm.gain || padded != matrix.inputs) {
    normalise(x, matrix.inputs, norm, scratch);
    x = scratch;
  }
  if (const float* balance = matrix.balance) {
    for (int at = 0; at < padded; at += kLanes) {
      store(scratch + at, mul(load(x + at), load(balance + at)));
    }
    x = scratch;
  }
  const float scale = A::rounds ? not_tiny(extent(x, padded).largest / 32767) : 1;
  operand.scales[row] = scale;
  Word* words = operand.words + static_cast<size_t>(row) * kGroupWords;
  for (int at = 0; at < padded; at += matrix.group) {
    put_scaled<A>(words, x + at, smaller(matrix.group, padded - at), 1 / scale);
    words += static_cast<size_t>(operand.rows) * kGroupWords;
  }
}

}  // namespace
}  // namespace rowmill
