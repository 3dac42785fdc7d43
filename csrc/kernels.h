// What each instruction set implements, as plain data and a table of functions.
//
// A row's result never depends on its neighbours, on the tiling or on the thread: integer sums are
// exact, and every float sum has one fixed order.
#pragma once

#include <cstddef>
#include <cstdint>

namespace rowmill {

constexpr int kLanes = 16;        // a vector, on every instruction set; also the tokens in a page
constexpr int kColumns = 32;      // outputs in a block of a matrix: one cache line of int8 pairs
constexpr int kGroupWords = 128;  // 256 products of 127 and 32,767 stay far inside an int32
constexpr int kChunkRows = 192;   // most rows in one call of `multiply` or `attend`
constexpr int kBlockPages = 4;    // attention folds keys in blocks of this many pages
constexpr int kMaxHeadSize = 512;

// Static, since a copy compiled for one instruction set must not be linked into another's code.
static constexpr int divide_up(int n, int by) { return (n + by - 1) / by; }
static constexpr int round_up(int n, int to) { return divide_up(n, to) * to; }

// What one multiply-add takes from each side: two int16, or one float.
struct Word {
  unsigned char bytes[4];
};

// backends/weights.py defines them. Those from swiglu on are gated.
enum class Activation { none, gelu_tanh, gelu, sigmoid, swiglu, geglu, clamped_swiglu };
static constexpr bool is_gated(Activation activation) { return activation >= Activation::swiglu; }

// Laid out by backends/cpu/packing.py. Each block holds, for each group of inputs,
//   int8:    float scales[32], then int8 weights[group / 2][32][2]
//   wide:    likewise with int16 weights, whose magnitudes in a group sum to under 65,536
//   float32: float weights[group][32]
// With a gated activation, a block is 16 columns of the gate and the same 16 of up.
struct Matrix {
  const char* blocks;
  const float* bias;     // [block_count * 32], or null
  const float* balance;  // [padded inputs], or null: weights were divided by it, inputs are not yet
  const float* centre;   // [padded inputs], or null: what was taken from each row of an output head
  size_t block_bytes;
  int block_count;
  int inputs;
  int group;  // inputs; a multiple of 32, and the last group may be shorter
  Activation activation;
  float limit;  // of clamped_swiglu
  bool wide;
};

struct Norm {
  const float* gain;  // padded with zeros to a multiple of 32; null for no norm
  const float* bias;  // likewise; null for RMSNorm
  float eps;
};

// The left side of a product. A fixed row stride lets a tile reach 12 rows from one register.
struct Operand {
  Word* words;    // [groups][rows][kGroupWords]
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

// One head's share of one page in one layer, with `width` the head size rounded up to 16:
//   Word keys[width / per_word][16 tokens], Word values[16 tokens / per_word][width], TokenScales
struct TokenScales {
  float key[kLanes];
  float log2_value[kLanes];
  float inverse_value[kLanes];
};

// As in backends/weights.py, with 0 or null for what a layer lacks. The norms are over one head.
struct Attention {
  int heads, kv_heads, head_size;
  float scale;
  Norm q_norm, k_norm, v_norm;
  int pairs;     // that RoPE turns
  int rotation;  // where their cosines start in a token's `rotations`
  float growth_rate;
  int growth_span;
  float cap;
  int window;
  const float* sinks;
  bool causal, gated, borrowed;
  size_t offset;  // of this layer in a page
  size_t head_bytes;
};

struct Token {
  const float* rotations;         // for each RoPE, its cosines and then its sines
  const int32_t* table;           // page ids, padded with zeros to whole blocks
  const int32_t* windowed_table;  // likewise, for the layers that have a window
  int position;
  int last;  // the position at which its sequence's chunk ends
  int row;   // in the qkv tensor
};

// A query is one head of one token. Those of a kv head are numbered token by token.
struct Attend {
  const Attention* attention;
  const Token* tokens;
  char* const* pages;  // by id
  const float* qkv;
  size_t qkv_stride;
  float* out;  // a row for each of `tokens`
  size_t out_stride;
};

static constexpr size_t attend_scratch_floats(int head_size) {
  return size_t{kChunkRows} * (2 * round_up(head_size, 32) + kLanes);
}

// A recurrent head's memory is kept in strips of columns, since they never mix and one fits in L1.
constexpr int kStrip = 2 * kLanes;

// One strip S of one head, over a sequence's chunk. For each token:
//   S = decay * S;  S += outer(key, rate * (value - (corrects ? key @ S : 0)))
//   out = query @ S + skip * value
struct Scan {
  float* memory;  // [key_size][kStrip]
  int key_size;
  int columns;  // that are written to `out`; a whole strip of `value` is read
  int tokens;
  bool corrects;  // the delta rule does, and Mamba-2 does not
  float skip;
  const float *query, *key, *value, *decay, *rate;  // of the first token
  size_t stride;                                    // of those five
  float* out;
  size_t out_stride;
};

struct Arithmetic {
  // `scratch` holds one padded row.
  void (*prepare)(const Matrix&, const Norm&, const float* x, size_t stride, const Operand&,
                  int row, float* scratch);
  void (*multiply)(const Product&, int first_row, int rows, int block, int blocks,
                   int out_block);  // 1 or 2 blocks
  void (*store)(const Attend&, int token);
  void (*attend)(const Attend&, int kv_head, int first_query, int queries, float* scratch);
  // Runs the multiply-add instruction alone, and returns how many operations that was.
  double (*spin)(int rounds, float* sink);
};

// Arrays of floats here are padded to a multiple of 16: logits with minus infinity, masses with 0.
struct Sampler {
  float (*largest)(const float* logits, int count);  // NaN if any is
  int (*find)(const float* logits, int count, float value);
  // Sums exp((logit - top) * sharpness), and keeps the terms unless `mass` is null.
  double (*exponentiate)(const float* logits, int count, float top, float sharpness, float* mass);
  double (*total)(const float* mass, int count, float least);
  // The largest mass such that those at least as large reach `wanted`, in number or in sum.
  // It is known to be at least `least`. `scratch` has room for count + 32.
  float (*threshold)(const float* mass, int count, float least, double wanted, bool by_number,
                     float* scratch);
};

struct Kernels {
  const char* name;
  Arithmetic int8, float32;
  Sampler sampler;
  // Writes norm(x), padded with zeros to a multiple of 32.
  void (*normalise)(const float* x, int size, const Norm&, float* out);
  // These two read and write whole vectors, up to 15 floats past `count`.
  void (*silu)(const float* x, int count, float* out);
  void (*soft_cap)(float* x, int count, float shift, float limit);  // of x + shift
  void (*scan)(const Scan&);
  float (*read)(const float* data, size_t count);  // as fast as memory allows
};

extern const Kernels kPortable, kAvx2, kAvx512, kAvx512Vnni, kNeon;

}  // namespace rowmill
