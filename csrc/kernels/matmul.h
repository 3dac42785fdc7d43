// Rows of activations times one block of a matrix.
//
// A group of the block, at most 16 KB once widened, stays in L1 while every tile of rows passes
// over it. Meanwhile the next group is fetched from memory, at a pace that ends with this one.
#pragma once

#include "kernels/math.h"

namespace rowmill {
namespace {

enum class Feed { words, bytes, bytes_keeping_words };

struct Pass {
  const Word* x;
  const char* bytes;    // int8 weights
  Word* words;          // the same, widened; or float32 weights
  const float* scales;  // of the weights
  float* sums;          // [rows][kColumns]
  int steps;
  bool first;  // group, so `sums` holds nothing yet
  uintptr_t ahead, ahead_pace;
  uintptr_t next_x;
};

template <class A, int Rows, int Panels, Feed feed>
ROWMILL_APART void run_tile(const Pass& pass) {
  Tile<A, Rows, Panels> tile;
  const Word* x = pass.x;
  const char* bytes = pass.bytes;
  Word* words = pass.words;
  uintptr_t ahead = pass.ahead, next_x = pass.next_x;
  const uintptr_t pace = pass.ahead_pace;
  for (const Word* end = x + pass.steps; x != end; x += 2) {
    ROWMILL_UNROLL for (int step = 0; step < 2; ++step) {
      typename A::Right right[Panels];
      ROWMILL_UNROLL for (int panel = 0; panel < Panels; ++panel) {
        if constexpr (feed == Feed::words) {
          right[panel] = A::right(words + panel * kLanes);
        } else {
          right[panel] = widen_pairs(bytes + panel * kLanes * 2);
          if constexpr (feed != Feed::bytes) store_pairs(words + panel * kLanes, right[panel]);
        }
      }
      prefetch<Level::second>(ahead);
      if constexpr (!A::rounds) prefetch<Level::second>(ahead + pace / 2);
      if constexpr (feed != Feed::bytes && Panels > 1) prefetch<Level::first>(next_x);
      tile.step(x + step, kGroupWords, right);
      ahead += pace;
      next_x += kTileRows * sizeof(Word);
      bytes += kColumns * 2;
      words += kColumns;
    }
  }
  float* const sums = pass.sums;
  F scales[Panels];
  ROWMILL_UNROLL for (int panel = 0; panel < Panels; ++panel) {
    scales[panel] = A::rounds ? load(pass.scales + panel * kLanes) : splat(1);
  }
  const bool first = pass.first;
  ROWMILL_UNROLL for (int row = 0; row < Rows; ++row) {
    ROWMILL_UNROLL for (int panel = 0; panel < Panels; ++panel) {
      float* sum = sums + row * kColumns + panel * kLanes;
      const F part = A::result(tile.sums[row][panel]);
      store(sum, first ? mul(part, scales[panel]) : mul_add(part, scales[panel], load(sum)));
    }
  }
}

template <class A, Feed feed>
ROWMILL_INLINE void run_rows(Pass pass, int rows) {
  constexpr int kPasses = kColumns / kLanes / kTilePanels;
  pass.ahead_pace = (pass.ahead_pace + kPasses - 1) / kPasses;
  for (int index = 0; index < kPasses; ++index) {
    with_constant<kTileRows>(
        rows, [&](auto count) { run_tile<A, decltype(count)::value, kTilePanels, feed>(pass); });
    pass.bytes += kLanes * 2;
    pass.words += kLanes;
    pass.scales += kLanes;
    pass.sums += kLanes;
    pass.ahead += pass.ahead_pace * pass.steps;
  }
}

// Scales, bias, adapter, activation and residual.
template <Activation activation>
void finish(const Product& product, const float* sums, int first_row, int rows, int block,
            int out_block) {
  constexpr int kOutputs = activation == Activation::swiglu ? 1 : 2;
  const Matrix& matrix = *product.matrix;
  F bias[2] = {splat(0), splat(0)};
  if (matrix.bias) {
    for (int half = 0; half < 2; ++half)
      bias[half] = load(matrix.bias + (2 * block + half) * kLanes);
  }
  for (int row = first_row; row < first_row + rows; ++row, sums += kColumns) {
    const F scale = splat(product.x.scales[row]);
    F y[2] = {mul_add(load(sums), scale, bias[0]), mul_add(load(sums + kLanes), scale, bias[1])};
    if (product.delta && row >= product.delta_from) {
      const float* delta =
          product.delta + (static_cast<size_t>(row) * matrix.block_count + block) * kColumns;
      y[0] = add(y[0], load(delta));
      y[1] = add(y[1], load(delta + kLanes));
    }
    if constexpr (activation == Activation::swiglu) y[0] = mul(silu(y[0]), y[1]);
    float* out = product.out + row * product.out_stride + out_block * kOutputs * kLanes;
    ROWMILL_UNROLL for (int half = 0; half < kOutputs; ++half, out += kLanes) {
      if constexpr (activation == Activation::gelu_tanh) y[half] = gelu_tanh(y[half]);
      store(out, product.accumulate ? add(load(out), y[half]) : y[half]);
    }
  }
}

template <class A>
void multiply(const Product& product, int first_row, int rows, int block, int out_block) {
  alignas(64) float sums[kChunkRows * kColumns];
  alignas(64) Word widened[kGroupWords * kColumns];
  constexpr int kStepBytes = kColumns * (A::rounds ? 2 : 4);
  constexpr int kScaleBytes = A::rounds ? kColumns * 4 : 0;
  const Matrix& matrix = *product.matrix;
  const auto finish_rows = matrix.activation == Activation::swiglu ? finish<Activation::swiglu>
                           : matrix.activation == Activation::none ? finish<Activation::none>
                                                                   : finish<Activation::gelu_tanh>;
  const int out_floats = matrix.activation == Activation::swiglu ? kLanes : kColumns;
  const int padded = round_up(matrix.inputs, 32);
  const int tiles = divide_up(rows, kTileRows);  // of even height: a low one would stall on latency
  const int height = rows / tiles, taller = rows % tiles;
  const size_t plane = static_cast<size_t>(product.x.rows) * kGroupWords;
  const Word* const first_x = product.x.words + static_cast<size_t>(first_row) * kGroupWords;
  const Word* x = first_x;
  const char* group = matrix.blocks + block * matrix.block_bytes;

  Pass pass;
  pass.ahead_pace = divide_up(kStepBytes, tiles);
  for (int at = 0; at < padded; at += matrix.group) {
    const bool last = at + matrix.group >= padded;
    pass.steps = smaller(matrix.group, padded - at) / A::per_word;
    pass.first = at == 0;
    pass.scales = reinterpret_cast<const float*>(group);
    pass.bytes = group + kScaleBytes;
    pass.words = A::rounds ? widened : reinterpret_cast<Word*>(const_cast<char*>(group));
    group = pass.bytes + pass.steps * kStepBytes;
    pass.ahead = address_of(group) + kScaleBytes;
    for (int line = 0; line < kScaleBytes; line += 64) {
      prefetch<Level::second>(address_of(group) + line);
    }
    const Word* const next_x = last ? first_x : x + plane;
    for (int tile = 0, row = 0; tile < tiles; ++tile) {
      const int count = height + (tile < taller);
      pass.x = x + row * kGroupWords;
      pass.next_x = address_of(tile + 1 < tiles ? pass.x + count * kGroupWords : next_x);
      pass.sums = sums + row * kColumns;
      if (last) {
        for (int index = row; index < row + count; ++index) {
          const float* out =
              product.out + (first_row + index) * product.out_stride + out_block * out_floats;
          prefetch<Level::second>(address_of(out));
          prefetch<Level::second>(address_of(out + out_floats - 1));
        }
      }
      if (!A::rounds || tile > 0) {
        run_rows<A, Feed::words>(pass, count);
      } else if constexpr (A::rounds) {
        if (tiles == 1) run_rows<A, Feed::bytes>(pass, count);
        if (tiles > 1) run_rows<A, Feed::bytes_keeping_words>(pass, count);
      }
      if (last) finish_rows(product, pass.sums, first_row + row, count, block, out_block);
      pass.ahead += pass.ahead_pace * pass.steps;
      row += count;
    }
    x = next_x;
  }
}

}  // namespace
}  // namespace rowmill
