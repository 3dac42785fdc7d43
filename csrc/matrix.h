// A packed matrix, and the kernels that multiply by it.
#pragma once

#include "blocks.h"
#include "vectors.h"

namespace rowmill {

constexpr int kColumns = 32;      // outputs in a block of a matrix: one cache line of int8 pairs
constexpr int kGroupWords = 128;  // 256 products of 127 and 32,767 stay far inside an int32
constexpr int kRotation = 64;     // inputs that a w8a8 product mixes with one another

// backends/weights.py defines them. Those from swiglu on are gated.
enum class Activation { none, gelu_tanh, gelu, sigmoid, swiglu, geglu, clamped_swiglu };
static constexpr bool is_gated(Activation activation) { return activation >= Activation::swiglu; }

// Named for the bits of a weight and of an activation, and laid out by backends/cpu/packing.py.
// Each block holds, for each group of inputs,
//   float32: float weights[group][32]
//   w8a16:   float scales[32], then int8 weights[group / 2][32][2]
//   w16a16:  likewise with int16 weights, whose magnitudes in a group sum to under 65,536
//   w8a8:    float scales[32], then bytes[group / run][32][run], as the ByteLayout says
//   blocks:  two panels, which blocks.h describes
// With a gated activation, a block is 16 columns of the gate and the same 16 of up.
enum class Format { float32, w8a16, w16a16, w8a8, blocks, count };

// What an instruction set's 8-bit product reads. A run of 0 means that it has none.
struct ByteLayout {
  int run;     // neighbouring inputs of one column
  int offset;  // added to each weight, where the instruction wants one side unsigned
};

struct Matrix {
  const char* blocks;
  const float* bias;     // [block_count * 32], or null
  const float* balance;  // [padded inputs], or null: weights were divided by it, inputs are not yet
  const float* centre;   // [padded inputs], or null: what was taken from each row of an output head
  size_t block_bytes;
  int block_count;
  int inputs;
  int group;  // inputs; a multiple of 32, or for w8a8 of 64. The last group may be shorter.
  Activation activation;
  float limit;  // of clamped_swiglu
  Format format;
  // Or null. What rounding took from each weight of a w8a8 head, in quarters of a step from -1.5:
  // [outputs][runs][16] bytes, where byte i has inputs i, i + 16, i + 32 and i + 48, from bit 0.
  const char* remainders;
  const Panel* panels;  // [block_count * 2], in the blocks format
};

// The left side of a product, which each format lays out in its own way. The 16-bit ones have
// words[groups][rows][kGroupWords]: a fixed row stride lets a tile reach 12 rows from one register.
struct Operand {
  Word* words;    // room for groups * rows * kGroupWords
  float* scales;  // [rows]
  int rows;
};

struct Product {
  const Matrix* matrix;
  Operand x;
  float* out;
  size_t out_stride;
  bool accumulate;     // add to what `out` holds
  const float* delta;  // adapters' terms, [rows][block_count * 32], for rows from `delta_from` on
  int delta_from;
};

// Floats that hold one padded row of inputs, in any format.
static constexpr int row_floats(int inputs) { return round_up(inputs, kRotation); }

// The kernels of one format.
struct Products {
  // `scratch` has row_floats.
  void (*prepare)(const Matrix&, const Norm&, const float* x, size_t stride, const Operand&,
                  int row, float* scratch);
  void (*multiply)(const Product&, int first_row, int rows, int block, int blocks,
                   int out_block);  // 1 or 2 blocks
  // Writes one output's weights to `out`, which has row_floats. The `centre` is left out.
  void (*unpack)(const Matrix&, int column, float* out);
  // Runs the multiply-add instruction alone, and returns how many operations that was.
  double (*spin)(int rounds, float* sink);
  // Adds the `remainders` to the largest of one row's `outputs`, which the product has written.
  void (*sharpen)(const Product&, int row, int outputs);
};

}  // namespace rowmill
