// The w8a8 format: int8 weights times int8 activations, at twice the rate of the 16-bit product.
//
// A few inputs are far larger than the rest, and would leave those no bits. So each run of 64 is
// multiplied by a Hadamard matrix, which spreads them out. The weights were multiplied by its
// inverse when they were packed, so the product is unchanged. A row has a scale for each group.
#pragma once

#include "kernels/matmul.h"
#include "kernels/rotation.h"
#include "kernels/rows.h"

namespace rowmill {
namespace {

#if defined(ROWMILL_BYTES)

constexpr int kByteWords = 64;  // of a row in one group

// An Operand holds Word bytes[groups][rows][kByteWords], and then RowScale[groups][rows].
struct RowScale {
  float scale;
  int32_t start;  // of each sum: it takes out what the weights' offset adds
};

ROWMILL_INLINE RowScale* row_scales(const Matrix& matrix, const Operand& x) {
  const size_t groups = divide_up(matrix.inputs, matrix.group);
  return reinterpret_cast<RowScale*>(x.words + groups * x.rows * kByteWords);
}

// Rounding is blind to a row's size, so RMSNorm's factor is left for the row's scale.
template <bool kGain>
ROWMILL_INLINE float rotate_row(const Matrix& matrix, const Norm& norm, const float* x,
                                uintptr_t next, float* out, RowScale* scales, int rows) {
  const int padded = row_floats(matrix.inputs);
  F squares[2] = {splat(0), splat(0)};
  for (int first = 0; first < padded; first += matrix.group, scales += rows) {
    F top = splat(0), broken = splat(0);
    for (int at = first; at < smaller(first + matrix.group, padded); at += kRotation) {
      F run[kRunVectors];
      ROWMILL_UNROLL for (int index = 0; index < kRunVectors; ++index) {
        const int place = at + index * kLanes;
        prefetch<Level::second>(next + place * sizeof(float));
        F value = load(x + place);
        if constexpr (kGain) {
          squares[index % 2] = mul_add(value, value, squares[index % 2]);
          value = mul(value, load(norm.gain + place));
        }
        run[index] = mul(value, load(matrix.balance + place));
      }
      rotate(run);
      ROWMILL_UNROLL for (int index = 0; index < kRunVectors; ++index) {
        store(out + at + index * kLanes, run[index]);
      }
      top = max(max(max(magnitude(run[0]), magnitude(run[1])), top),
                max(magnitude(run[2]), magnitude(run[3])));
      broken = mul_add(run[0], splat(0), broken);  // a value that is not finite reaches every lane
    }
    scales->scale = not_tiny(max_of(add(top, broken)) * (1.0f / 127));
  }
  if constexpr (!kGain) return 1;
  const float total = sum_of(add(squares[0], squares[1]));
  return 1 / sqrtf(total / static_cast<float>(matrix.inputs) + norm.eps) + total * 0;
}

void prepare_bytes(const Matrix& matrix, const Norm& norm, const float* x, size_t stride,
                   const Operand& operand, int row, float* scratch) {
  const int padded = row_floats(matrix.inputs);
  const uintptr_t next = address_of(x) + stride * sizeof(float);
  RowScale* scales = row_scales(matrix, operand) + row;
  const bool whole_runs = padded == matrix.inputs, fused = norm.gain && !norm.bias && whole_runs;
  if (!fused && (norm.gain || !whole_runs)) {
    normalise(x, matrix.inputs, norm, scratch);
    memset(scratch + matrix.inputs, 0, (padded - matrix.inputs) * sizeof(float));
    x = scratch;
  }
  operand.scales[row] =
      fused ? rotate_row<true>(matrix, norm, x, next, scratch, scales, operand.rows)
            : rotate_row<false>(matrix, norm, x, next, scratch, scales, operand.rows);
  Word* words = operand.words + static_cast<size_t>(row) * kByteWords;
  for (int first = 0; first < padded; first += matrix.group, scales += operand.rows) {
    const F by = splat(1 / scales->scale);
    I offsets = no_sums();
    for (int at = 0; at < smaller(matrix.group, padded - first); at += kRotation) {
      F run[kRunVectors];
      ROWMILL_UNROLL for (int index = 0; index < kRunVectors; ++index) {
        run[index] = mul(load(scratch + first + at + index * kLanes), by);
      }
      prefetch<Level::second>(address_of(words) + kByteWords * sizeof(Word) + at);
      offsets = store_bytes(words + at / sizeof(Word), run, offsets);
    }
    scales->start = -sum_of(offsets);
    words += static_cast<size_t>(operand.rows) * kByteWords;
  }
}

#if !defined(ROWMILL_OWN_BYTE_TILE)
template <int Rows, int Panels>
struct ByteTile {
  I tile[Rows][Panels];

  ROWMILL_INLINE void start(int row, int32_t sum) {
    ROWMILL_UNROLL for (int panel = 0; panel < Panels; ++panel) tile[row][panel] = splat_sums(sum);
  }

  // One run of inputs. The second block's weights lie `apart` bytes after the first's.
  ROWMILL_INLINE void step(const Word* x, int stride, const char* weights, size_t apart) {
    Q right[Panels];
    ROWMILL_UNROLL for (int panel = 0; panel < Panels; ++panel) {
      right[panel] = load_quads(weights + panel / 2 * apart + panel % 2 * kLanes * sizeof(Word));
    }
    ROWMILL_UNROLL for (int row = 0; row < Rows; ++row) {
      const Quad left = splat_quad(x + row * stride);
      ROWMILL_UNROLL for (int panel = 0; panel < Panels; ++panel) {
        tile[row][panel] = dot_quads(tile[row][panel], right[panel], left);
      }
    }
  }

  ROWMILL_INLINE I sums(int row, int panel) const { return tile[row][panel]; }
};
#endif

struct BytePass {
  const Word* x;
  const RowScale* x_scales;
  const char* weights;  // of the first block
  const float* scales;
  size_t block_bytes;
  float* sums;  // [rows][columns]
  int inputs;
  bool first;                   // group, so `sums` holds nothing yet
  uintptr_t ahead, ahead_pace;  // weights to fetch, and how many bytes for every 8 inputs
  uintptr_t next_x;
};

// With `kHungry`, a tile or two must fetch the whole next group, so one line a turn is too few.
template <int Blocks, int Rows, int Panels, bool kHungry>
ROWMILL_APART void run_byte_tile(const BytePass& pass) {
  constexpr int kRun = kByteLayout.run, kWidth = Blocks * kColumns;
  ByteTile<Rows, Panels> tile;
  ROWMILL_UNROLL for (int row = 0; row < Rows; ++row) tile.start(row, pass.x_scales[row].start);
  const Word* x = pass.x;
  const char* weights = pass.weights;
  uintptr_t ahead = pass.ahead, next_x = pass.next_x;
  const size_t pace = pass.ahead_pace, apart = pass.block_bytes;
  const Word* const end = x + pass.inputs / sizeof(Word);
  do {
    ROWMILL_UNROLL for (int line = 0; line < (kHungry ? 4 : 1); ++line) {
      ROWMILL_UNROLL for (int block = 0; block < Blocks; ++block) {
        prefetch<Level::second>(ahead + block * apart + line * 64);
      }
    }
    if (Blocks > 1) prefetch<Level::first>(next_x);
    ROWMILL_UNROLL for (int at = 0; at < 8; at += kRun) {
      tile.step(x + at / sizeof(Word), kByteWords, weights + at * kColumns, apart);
    }
    weights += 8 * kColumns;
    ahead += pace;
    next_x += 64;
  } while ((x += 2) != end);

  float* const sums = pass.sums;
  const bool first = pass.first;
  ROWMILL_UNROLL for (int panel = 0; panel < Panels; ++panel) {
    const F scales = load(pass.scales + panel / 2 * apart / 4 + panel % 2 * kLanes);
    ROWMILL_UNROLL for (int row = 0; row < Rows; ++row) {
      float* sum = sums + row * kWidth + panel * kLanes;
      const F part = mul(to_float(tile.sums(row, panel)), scales);
      const F scale = splat(pass.x_scales[row].scale);
      store(sum, first ? mul(part, scale) : mul_add(part, scale, load(sum)));
    }
  }
}

template <int Blocks, bool kHungry>
ROWMILL_INLINE void run_byte_rows(const BytePass& pass, int rows) {
  with_constant<kRows<Blocks>>(rows, [&](auto count) {
    const auto run = run_byte_tile<Blocks, decltype(count)::value, kPanels<Blocks>, kHungry>;
    if constexpr (kPanels<Blocks> > 1) {
      run(pass);
    } else {  // the registers hold half a block
      BytePass half = pass;
      half.ahead_pace = (pass.ahead_pace + 1) / 2;
      run(half);
      half.weights += kLanes * kByteLayout.run;
      half.scales += kLanes;
      half.sums += kLanes;
      half.ahead += half.ahead_pace * pass.inputs / 8;
      run(half);
    }
  });
}

// As in multiply_blocks, a group of the weights stays in L1 while every tile passes over it.
template <int Blocks>
void multiply_byte_blocks(const Product& product, int first_row, int rows, int block,
                          int out_block) {
  constexpr int kWidth = Blocks * kColumns, kScaleBytes = kColumns * 4;
  alignas(64) float sums[kChunkRows * kWidth];
  const Matrix& matrix = *product.matrix;
  const auto finish_rows = kFinishes[static_cast<int>(matrix.activation)];
  const int out_floats = is_gated(matrix.activation) ? kLanes : kColumns;
  const int padded = row_floats(matrix.inputs);
  const int tiles = divide_up(rows, kRows<Blocks>);
  const int height = rows / tiles, taller = rows % tiles;
  const Word* const first_x = product.x.words + static_cast<size_t>(first_row) * kByteWords;
  const Word* x = first_x;
  const RowScale* x_scales = row_scales(matrix, product.x) + first_row;
  const char* group = matrix.blocks + block * matrix.block_bytes;

  BytePass pass;
  pass.block_bytes = matrix.block_bytes;
  pass.ahead_pace = divide_up(8 * kColumns, tiles);
  for (int at = 0; at < padded; at += matrix.group, x_scales += product.x.rows) {
    const bool last = at + matrix.group >= padded;
    pass.inputs = smaller(matrix.group, padded - at);
    pass.first = at == 0;
    pass.scales = reinterpret_cast<const float*>(group);
    pass.weights = group + kScaleBytes;
    group = pass.weights + pass.inputs * kColumns;
    pass.ahead = address_of(group) + (last ? (Blocks - 1) * matrix.block_bytes : 0);
    for (int line = 0; line < kScaleBytes; line += 64, pass.ahead += 64) {
      for (int index = 0; index < Blocks; ++index) {
        prefetch<Level::second>(pass.ahead + index * matrix.block_bytes);
      }
    }
    const Word* const next_x =
        last ? first_x : x + static_cast<size_t>(product.x.rows) * kByteWords;
    for (int tile = 0, row = 0; tile < tiles; ++tile) {
      const int count = height + (tile < taller);
      pass.x = x + row * kByteWords;
      pass.x_scales = x_scales + row;
      pass.next_x = address_of(tile + 1 < tiles ? pass.x + count * kByteWords : next_x);
      pass.sums = sums + row * kWidth;
      for (int index = first_row + row; last && index < first_row + row + count; ++index) {
        const float* out = product.out + index * product.out_stride + out_block * out_floats;
        for (int line = 0; line < Blocks * out_floats; line += kLanes) {
          prefetch<Level::second>(address_of(out + line));
        }
      }
      tiles < 4 ? run_byte_rows<Blocks, true>(pass, count)
                : run_byte_rows<Blocks, false>(pass, count);
      for (int index = 0; last && index < Blocks; ++index) {
        finish_rows(product, pass.sums + index * kColumns, kWidth, first_row + row, count,
                    block + index, out_block + index);
      }
      pass.ahead += pass.ahead_pace * pass.inputs / 8;
      row += count;
    }
    x = next_x;
  }
}

void multiply_bytes(const Product& product, int first_row, int rows, int block, int blocks,
                    int out_block) {
  if constexpr (kTilePanels == 4) {
    if (blocks == 2 && rows > kRows<1>) {
      return multiply_byte_blocks<2>(product, first_row, rows, block, out_block);
    }
  }
  for (int index = 0; index < blocks; ++index) {
    multiply_byte_blocks<1>(product, first_row, rows, block + index, out_block + index);
  }
}

void unpack_bytes(const Matrix& matrix, int column, float* out) {
  constexpr int kRun = kByteLayout.run;
  const char* group = matrix.blocks + column / kColumns * matrix.block_bytes;
  const int lane = column % kColumns, padded = row_floats(matrix.inputs);
  for (int first = 0; first < padded; first += matrix.group) {
    const float scale = reinterpret_cast<const float*>(group)[lane];
    const char* const weights = group + kColumns * sizeof(float) + lane * kRun;
    for (int at = 0; at < smaller(matrix.group, padded - first); at += kRun) {
      ROWMILL_UNROLL for (int index = 0; index < kRun; ++index) {
        const char byte = weights[at * kColumns + index];
        out[first + at + index] = scale * static_cast<int8_t>(byte ^ kByteLayout.offset);
      }
    }
    group += kColumns * (sizeof(float) + matrix.group);
  }
  for (int at = 0; at < padded; at += kRotation) {
    F run[kRunVectors];
    for (int index = 0; index < kRunVectors; ++index) run[index] = load(out + at + index * kLanes);
    rotate(run);
    for (int index = 0, place = at; index < kRunVectors; ++index, place += kLanes) {
      store(out + place, mul(run[index], load(matrix.balance + place)));
    }
  }
}

double spin_bytes(int rounds, float* sink) {
  ByteTile<kTileRows, kTilePanels> tile;
  ROWMILL_UNROLL for (int row = 0; row < kTileRows; ++row) tile.start(row, row);
  alignas(64) char weights[8 * kColumns] = {};
  memcpy(weights, sink, kLanes * sizeof(float));
  for (int round = 0; round < rounds; ++round) {
    tile.step(reinterpret_cast<const Word*>(sink), 2, weights, 2 * kLanes * sizeof(Word));
  }
  F all = splat(0);
  ROWMILL_UNROLL for (int row = 0; row < kTileRows; ++row) {
    ROWMILL_UNROLL for (int panel = 0; panel < kTilePanels; ++panel) {
      all = add(all, to_float(tile.sums(row, panel)));
    }
  }
  store(sink, all);
  return 2.0 * rounds * kTileRows * kTilePanels * kLanes * kByteLayout.run;
}

#endif

}  // namespace
}  // namespace rowmill
