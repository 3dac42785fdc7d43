// A layer's attention, its cache's pages, and the kernels that write and read them.
#pragma once

#include "vectors.h"

namespace rowmill {

constexpr int kBlockPages = 4;  // attention folds keys in blocks of this many pages
constexpr int kMaxHeadSize = 512;

// kernels/cached.h defines them. With int8, a head is a multiple of 64 values.
enum class CacheFormat { float32, int16, int8, count };
static constexpr int per_word(CacheFormat format) { return 1 << static_cast<int>(format); }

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
  CacheFormat format;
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

// The kernels of one format of the cache.
struct Attending {
  void (*store)(const Attend&, int token);
  void (*attend)(const Attend&, int kv_head, int first_query, int queries, float* scratch);
};

}  // namespace rowmill
