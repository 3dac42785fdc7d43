// Rows of activations times one or two blocks of a matrix.
//
// A group of the blocks, widened to at most 16 KB each, stays in L1 while every tile of rows passes
// over it. Meanwhile the next group is fetched from memory, at a pace that ends with this one.
#pragma once

#include <type_traits>

#include "kernels/arithmetic.h"
#include "kernels/epilogue.h"

namespace rowmill {
namespace {

enum class Feed { words, bytes, bytes_keeping_words };

struct Pass {
  const Word* x;
  const char* group;  // of the first block: its weights as they are stored
  const float* scales;
  size_t block_bytes;
  Word* widened;  // [steps][columns]
  float* sums;    // [rows][columns]
  int steps;
  bool first;                   // group, so `sums` holds nothing yet
  uintptr_t ahead, ahead_pace;  // weights to fetch, and how many bytes in every two steps
  uintptr_t next_x;
};

template <class A>
constexpr int kStepBytes = kColumns * (A::widens ? 2 : 4);

template <class A, int Blocks, int Rows, int Panels, Feed feed>
ROWMILL_APART void run_tile(const Pass& pass) {
  constexpr int kWidth = Blocks * kColumns;
  constexpr bool kHungry = !A::widens || feed == Feed::bytes;  // one line a turn is too few
  Tile<A, Rows, Panels> tile;
  const Word* x = pass.x;
  const char* group = pass.group;
  Word* widened = pass.widened;
  uintptr_t ahead = pass.ahead, next_x = pass.next_x;
  const size_t pace = pass.ahead_pace, apart = pass.block_bytes;
  const Word* const end = x + pass.steps;
  do {
    ROWMILL_UNROLL for (int step = 0; step < 2; ++step) {
      typename A::Right right[Panels];
      ROWMILL_UNROLL for (int panel = 0; panel < Panels; ++panel) {
        const char* stored = group + panel / 2 * apart + panel % 2 * kStepBytes<A> / 2;
        if constexpr (!A::widens) {
          right[panel] = A::right(reinterpret_cast<const Word*>(stored));
        } else if constexpr (feed == Feed::words) {
          right[panel] = A::right(widened + panel * kLanes);
        } else {
          right[panel] = widen_pairs(stored);
          if constexpr (feed != Feed::bytes) store_pairs(widened + panel * kLanes, right[panel]);
        }
      }
      if (kHungry || step == 0) {
        ROWMILL_UNROLL for (int block = 0; block < Blocks; ++block) {
          prefetch<Level::second>(ahead + block * apart + step * pace / 2);
        }
      }
      if (Blocks > 1 && step == 1) prefetch<Level::first>(next_x);
      tile.step(x + step, kGroupWords, right);
      group += kStepBytes<A>;
      widened += kWidth;
    }
    ahead += pace;
    next_x += 64;
  } while ((x += 2) != end);

  float* const sums = pass.sums;
  const bool first = pass.first;
  ROWMILL_UNROLL for (int panel = 0; panel < Panels; ++panel) {
    const F scales =
        A::rounds ? load(pass.scales + panel / 2 * apart / 4 + panel % 2 * kLanes) : splat(1);
    ROWMILL_UNROLL for (int row = 0; row < Rows; ++row) {
      float* sum = sums + row * kWidth + panel * kLanes;
      const F part = A::result(tile.sums[row][panel]);
      store(sum, first ? mul(part, scales) : mul_add(part, scales, load(sum)));
    }
  }
}

template <int Blocks>
constexpr int kPanels = smaller(kTilePanels, 2 * Blocks);
template <int Blocks>
constexpr int kRows = kTileRows * kTilePanels / kPanels<Blocks>;

template <class A, int Blocks, Feed feed>
ROWMILL_INLINE void run_rows(const Pass& pass, int rows) {
  with_constant<kRows<Blocks>>(rows, [&](auto count) {
    const auto run = run_tile<A, Blocks, decltype(count)::value, kPanels<Blocks>, feed>;
    if constexpr (kPanels<Blocks> > 1) {
      run(pass);
    } else {  // the registers hold half a block
      Pass half = pass;
      half.ahead_pace = (pass.ahead_pace + 1) / 2;
      run(half);
      half.group += kStepBytes<A> / 2;
      half.widened += kLanes;
      half.scales += kLanes;
      half.sums += kLanes;
      half.ahead += half.ahead_pace * pass.steps / 2;
      run(half);
    }
  });
}

template <class A, int Blocks>
void multiply_blocks(const Product& product, int first_row, int rows, int block, int out_block) {
  constexpr int kWidth = Blocks * kColumns, kScaleBytes = A::rounds ? kColumns * 4 : 0;
  alignas(64) float sums[kChunkRows * kWidth];
  alignas(64) Word widened[A::widens ? kGroupWords * kWidth : 1];
  const Matrix& matrix = *product.matrix;
  const auto finish_rows = kFinishes[static_cast<int>(matrix.activation)];
  const int out_floats = is_gated(matrix.activation) ? kLanes : kColumns;
  const int padded = round_up(matrix.inputs, 32);
  const int tiles = divide_up(rows, kRows<Blocks>);  // of even height: a low one waits on latency
  const int height = rows / tiles, taller = rows % tiles;
  const size_t plane = static_cast<size_t>(product.x.rows) * kGroupWords;
  const Word* const first_x = product.x.words + static_cast<size_t>(first_row) * kGroupWords;
  const Word* x = first_x;
  const char* group = matrix.blocks + block * matrix.block_bytes;

  Pass pass;
  pass.block_bytes = matrix.block_bytes;
  pass.widened = widened;
  pass.ahead_pace = divide_up(2 * kStepBytes<A>, tiles);
  for (int at = 0; at < padded; at += matrix.group) {
    const bool last = at + matrix.group >= padded;
    pass.steps = smaller(matrix.group, padded - at) / A::per_word;
    pass.first = at == 0;
    pass.scales = reinterpret_cast<const float*>(group);
    pass.group = group + kScaleBytes;
    group = pass.group + pass.steps * kStepBytes<A>;
    pass.ahead = address_of(group) + (last ? (Blocks - 1) * matrix.block_bytes : 0);
    for (int line = 0; line < kScaleBytes; line += 64, pass.ahead += 64) {
      for (int index = 0; index < Blocks; ++index) {
        prefetch<Level::second>(pass.ahead + index * matrix.block_bytes);
      }
    }
    const Word* const next_x = last ? first_x : x + plane;
    for (int tile = 0, row = 0; tile < tiles; ++tile) {
      const int count = height + (tile < taller);
      pass.x = x + row * kGroupWords;
      pass.next_x = address_of(tile + 1 < tiles ? pass.x + count * kGroupWords : next_x);
      pass.sums = sums + row * kWidth;
      for (int index = first_row + row; last && index < first_row + row + count; ++index) {
        const float* out = product.out + index * product.out_stride + out_block * out_floats;
        for (int line = 0; line < Blocks * out_floats; line += kLanes) {
          prefetch<Level::second>(address_of(out + line));
        }
      }
      if (!A::widens || tile > 0) {
        run_rows<A, Blocks, Feed::words>(pass, count);
      } else if constexpr (A::widens) {
        if (Blocks == 1 && tiles == 1) {
          run_rows<A, 1, Feed::bytes>(pass, count);
        } else {
          run_rows<A, Blocks, Feed::bytes_keeping_words>(pass, count);
        }
      }
      for (int index = 0; last && index < Blocks; ++index) {
        finish_rows(product, pass.sums + index * kColumns, kWidth, first_row + row, count,
                    block + index, out_block + index);
      }
      pass.ahead += pass.ahead_pace * pass.steps / 2;
      row += count;
    }
    x = next_x;
  }
}

template <class A>
void multiply(const Product& product, int first_row, int rows, int block, int blocks,
              int out_block) {
  if constexpr (kTilePanels == 4) {
    if (blocks == 2 && rows > kRows<1>) {
      return multiply_blocks<A, 2>(product, first_row, rows, block, out_block);
    }
  }
  for (int index = 0; index < blocks; ++index) {
    multiply_blocks<A, 1>(product, first_row, rows, block + index, out_block + index);
  }
}

template <class A>
void unpack(const Matrix& matrix, int column, float* out) {
  using Stored =
      std::conditional_t<A::widens, int8_t, std::conditional_t<A::rounds, int16_t, float>>;
  const char* group = matrix.blocks + column / kColumns * matrix.block_bytes;
  const int lane = column % kColumns;
  for (int first = 0; first < matrix.inputs; first += matrix.group) {
    const float scale = A::rounds ? reinterpret_cast<const float*>(group)[lane] : 1;
    const auto* weights = reinterpret_cast<const Stored*>(group + (A::rounds ? kColumns * 4 : 0));
    for (int at = 0; at < smaller(matrix.group, matrix.inputs - first); ++at) {
      const int word = at / A::per_word * kColumns + lane;
      out[first + at] = scale * weights[word * A::per_word + at % A::per_word];
    }
    group = reinterpret_cast<const char*>(weights + kColumns * matrix.group);
  }
  for (int at = 0; matrix.balance && at < matrix.inputs; ++at) out[at] *= matrix.balance[at];
}

}  // namespace
}  // namespace rowmill
