// What every format does with a block's sums: scales, bias, adapter, activation and residual.
#pragma once

#include "kernels/math.h"

namespace rowmill {
namespace {

template <Activation activation>
void finish(const Product& product, const float* sums, int width, int first_row, int rows,
            int block, int out_block) {
  constexpr int kOutputs = is_gated(activation) ? 1 : 2;
  const Matrix& matrix = *product.matrix;
  F bias[2] = {splat(0), splat(0)};
  if (matrix.bias) {
    for (int half = 0; half < 2; ++half)
      bias[half] = load(matrix.bias + (2 * block + half) * kLanes);
  }
  for (int row = first_row; row < first_row + rows; ++row, sums += width) {
    const F scale = splat(product.x.scales[row]);
    F y[2] = {mul_add(load(sums), scale, bias[0]), mul_add(load(sums + kLanes), scale, bias[1])};
    if (product.delta && row >= product.delta_from) {
      const float* delta =
          product.delta + (static_cast<size_t>(row) * matrix.block_count + block) * kColumns;
      y[0] = add(y[0], load(delta));
      y[1] = add(y[1], load(delta + kLanes));
    }
    if constexpr (activation == Activation::swiglu) y[0] = mul(silu(y[0]), y[1]);
    if constexpr (activation == Activation::geglu) y[0] = mul(gelu_tanh(y[0]), y[1]);
    if constexpr (activation == Activation::clamped_swiglu) {
      y[0] = clamped_swiglu(y[0], y[1], matrix.limit);
    }
    float* out = product.out + row * product.out_stride + out_block * kOutputs * kLanes;
    ROWMILL_UNROLL for (int half = 0; half < kOutputs; ++half, out += kLanes) {
      if constexpr (activation == Activation::gelu_tanh) y[half] = gelu_tanh(y[half]);
      if constexpr (activation == Activation::gelu) y[half] = gelu(y[half]);
      if constexpr (activation == Activation::sigmoid) y[half] = sigmoid(y[half]);
      store(out, product.accumulate ? add(load(out), y[half]) : y[half]);
    }
  }
}

// In the order of Activation.
constexpr decltype(&finish<Activation::none>) kFinishes[] = {
    finish<Activation::none>,          finish<Activation::gelu_tanh>, finish<Activation::gelu>,
    finish<Activation::sigmoid>,       finish<Activation::swiglu>,    finish<Activation::geglu>,
    finish<Activation::clamped_swiglu>};

}  // namespace
}  // namespace rowmill
