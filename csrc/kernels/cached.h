// The formats of the cache: how each rounds a head and attention's weights, and multiplies them.
#pragma once

#include "kernels/rotation.h"
#include "kernels/rows.h"

namespace rowmill {
namespace {

// A query's or a key's words are its values over `scale`. A query's sums begin at `start`.
struct Rounding {
  float scale;
  int32_t start;
};

// In each, `head` is padded with zeros to `count`, a multiple of 32, and may be overwritten.
// `weights` are those of a whole block: four vectors.
struct Float32Cache : Float32 {
  using Mixing = Float32;
  static constexpr float largest_weight = 1;
  static constexpr uint32_t key_offsets = 0;
  static ROWMILL_INLINE Sums first_sums(int32_t) { return zero(); }
  static ROWMILL_INLINE Rounding put_key(Word* words, float* head, int count) {
    put_scaled<Float32>(words, head, count, 1);
    return {1, 0};
  }
  static ROWMILL_INLINE float put_value(Word* words, float* head, int count, float) {
    return put_key(words, head, count).scale;
  }
  static ROWMILL_INLINE F weight(F below_top) { return exp2_of(below_top); }
  static ROWMILL_INLINE void put_weights(Word* words, const F* weights) {
    put(words, weights[0], weights[1]);
    put(words + 2 * kLanes, weights[2], weights[3]);
  }
};

// Values get 12 bits and weights 14, so that a block of 64 sums inside an int32.
struct Int16Cache : Int16 {
  using Mixing = Int16;
  static constexpr float largest_weight = 16383;
  static constexpr uint32_t key_offsets = 0;
  static ROWMILL_INLINE Sums first_sums(int32_t) { return zero(); }
  static ROWMILL_INLINE Rounding put_key(Word* words, float* head, int count) {
    // Two vectors of this length have a dot product inside an int32, with room for their rounding.
    constexpr float kLongest = 46300;
    const Extent found = extent(head, count);
    const float by_largest = found.largest / 32767, by_length = found.length / kLongest;
    const float scale = not_tiny(by_length > by_largest ? by_length : by_largest);
    put_scaled<Int16>(words, head, count, 1 / scale);
    return {scale, 0};
  }
  static ROWMILL_INLINE float put_value(Word* words, float* head, int count, float largest) {
    put_scaled<Int16>(words, head, count, 1 / (largest / 2047));
    return largest / 2047;
  }
  static ROWMILL_INLINE F weight(F below_top) { return rough_exp2_of(below_top, largest_weight); }
  static ROWMILL_INLINE void put_weights(Word* words, const F* weights) {
    put(words, weights[0], weights[1]);
    put(words + kLanes, weights[2], weights[3]);
  }
};

#if defined(ROWMILL_BYTES)
// Half the memory and twice the rate, for heads of whole runs. Queries and keys are rotated.
struct Int8Cache : Int8 {
  using Mixing = Shares;
  static constexpr float largest_weight = kLargestShare;
  static constexpr uint32_t key_offsets = 0x01010101u * kByteLayout.offset;
  static ROWMILL_INLINE Sums first_sums(int32_t start) { return splat_sums(start); }
  static ROWMILL_INLINE Rounding put_key(Word* words, float* head, int count) {
    scramble(head, count);
    F top = splat(0), broken = splat(0);
    for (int at = 0; at < count; at += kRotation) {
      top = max(max(max(magnitude(load(head + at)), magnitude(load(head + at + 16))), top),
                max(magnitude(load(head + at + 32)), magnitude(load(head + at + 48))));
      broken = mul_add(load(head + at), splat(0), broken);  // the rotation spreads it to every lane
    }
    const float step = not_tiny(max_of(add(top, broken)) * (1.0f / 127));
    return {step * (1.0f / 8), -sum_of(put_bytes(words, head, count, 1 / step))};
  }
  static ROWMILL_INLINE float put_value(Word* words, float* head, int count, float largest) {
    put_bytes(words, head, count, 127 / largest);
    return largest * (1.0f / 127);
  }
  static ROWMILL_INLINE F weight(F below_top) { return coarse_exp2_of(below_top, largest_weight); }
  static ROWMILL_INLINE void put_weights(Word* words, const F* weights) {
    store_shares(words, weights);
  }

 private:
  static ROWMILL_INLINE I put_bytes(Word* words, const float* head, int count, float factor) {
    I offsets = no_sums();
    for (int at = 0; at < count; at += kRotation) {
      F run[kRunVectors];
      ROWMILL_UNROLL for (int index = 0; index < kRunVectors; ++index) {
        run[index] = mul(load(head + at + index * kLanes), splat(factor));
      }
      offsets = store_bytes(words + at / per_word, run, offsets);
    }
    return offsets;
  }
};
#endif

}  // namespace
}  // namespace rowmill
