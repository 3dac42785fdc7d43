// A token's heads on their way into attention: norm, RoPE, rounding, and the write to the cache.
#pragma once

#include "kernels/cached.h"

namespace rowmill {
namespace {

template <class A>
struct HeadLayout {
  int width, key_steps;
  size_t values, scales;  // offsets, in bytes

  explicit HeadLayout(int head_size)
      : width(round_up(head_size, kLanes)),
        key_steps(width / A::per_word),
        values(key_steps * kLanes * sizeof(Word)),
        scales(2 * values) {}
};

ROWMILL_INLINE const int32_t* table_of(const Attention& attention, const Token& token) {
  return attention.window ? token.windowed_table : token.table;
}

// From one head's query to the next in a row.
ROWMILL_INLINE int query_stride(const Attention& attention) {
  return attention.gated ? 2 * attention.head_size : attention.head_size;
}

// Writes a query or a key as words, padded to 32 values.
template <class A>
Rounding encode_head(const float* x, const Attention& attention, const Norm& norm,
                     const Token& token, Word* words) {
  const int size = attention.head_size;
  alignas(64) float head[kMaxHeadSize];
  normalise(x, size, norm, head);
  if (const int half = attention.pairs) {
    const float* rotation = token.rotations + attention.rotation;
    int at = 0;
    for (; at + kLanes <= half; at += kLanes) {
      const F a = load(head + at), b = load(head + half + at);
      const F cosine = load(rotation + at), sine = load(rotation + half + at);
      store(head + at, sub(mul(a, cosine), mul(b, sine)));
      store(head + half + at, add(mul(b, cosine), mul(a, sine)));
    }
    for (; at < half; ++at) {
      const float a = head[at], b = head[half + at];
      head[at] = a * rotation[at] - b * rotation[half + at];
      head[half + at] = b * rotation[at] + a * rotation[half + at];
    }
  }
  return A::put_key(words, head, round_up(size, 32));
}

template <class A>
void store_token(const Attend& job, int index) {
  constexpr size_t kValueBytes = sizeof(Word) / A::per_word;
  const Attention& attention = *job.attention;
  const Token& token = job.tokens[index];
  const int size = attention.head_size, padded = round_up(size, 32), slot = token.position % kLanes;
  const HeadLayout<A> layout(size);
  const float* key =
      job.qkv + token.row * job.qkv_stride + attention.heads * query_stride(attention);
  char* head = job.pages[table_of(attention, token)[token.position / kLanes]] + attention.offset;
  alignas(64) Word words[kMaxHeadSize];
  alignas(64) float value[kMaxHeadSize];

  const size_t value_row = layout.values + slot / A::per_word * layout.width * sizeof(Word);
  const auto fetch = [&](uintptr_t of) {  // stores would wait for these lines a few at a time
    for (size_t at = 0; at < layout.values; at += 64) prefetch<Level::second>(of + at);
    for (size_t at = 0; at < layout.width * sizeof(Word); at += 64)
      prefetch<Level::second>(of + value_row + at);
    for (size_t at = 0; at < sizeof(TokenScales); at += 64)
      prefetch<Level::second>(of + layout.scales + at);
  };
  if (attention.kv_heads * size <= 512) {  // the next token's, unless they would crowd the queue
    const uintptr_t next = address_of(key) + job.qkv_stride * sizeof(float);
    for (size_t at = 0; at < 2 * sizeof(float) * attention.kv_heads * size; at += 64)
      prefetch<Level::second>(next + at);
  }
  const bool cold = slot == 0 || index == 0 || job.tokens[index - 1].table != token.table;
  if (cold) fetch(address_of(head));

  for (int kv = 0; kv < attention.kv_heads; ++kv, key += size, head += attention.head_bytes) {
    if (cold && kv + 1 < attention.kv_heads) fetch(address_of(head + attention.head_bytes));
    auto* scales = reinterpret_cast<TokenScales*>(head + layout.scales);
    scales->key[slot] = encode_head<A>(key, attention, attention.k_norm, token, words).scale;
    Word* keys = reinterpret_cast<Word*>(head) + slot;
    for (int step = 0; step < layout.key_steps; ++step) {
      keys[step * kLanes] = bits<Word>(bits<uint32_t>(words[step]) ^ A::key_offsets);
    }

    normalise(key + attention.kv_heads * size, size, attention.v_norm, value);
    float largest = extent(value, padded).largest;
    if (largest != largest) {  // later tenants of the page multiply this slot by 0, and need a 0
      memset(value, 0, padded * sizeof(float));
      scales->key[slot] = largest;
      largest = 0;
    }
    const float scale = A::put_value(words, value, padded, largest < 1e-9f ? 1e-9f : largest);
    scales->log2_value[slot] = log2f(scale);
    scales->inverse_value[slot] = 1 / scale;
    const char* from = reinterpret_cast<const char*>(words);
    char* to = head + value_row + slot % A::per_word * kValueBytes;
    for (int first = 0; first < layout.width; first += kLanes) {
      ROWMILL_UNROLL for (int at = 0; at < kLanes; ++at) {
        memcpy(to + (first + at) * sizeof(Word), from + (first + at) * kValueBytes, kValueBytes);
      }
    }
  }
}

}  // namespace
}  // namespace rowmill
