// NEON on AArch64: a vector is four registers. ROWMILL_DOT adds the 8-bit dot product, and
// ROWMILL_I8MM the 8-bit matrix product as well.
#pragma once

#include <arm_neon.h>

#include "simd/common.h"

namespace rowmill {
namespace {

// Of 32 registers: 24 sums, 4 of weights and 1 input, which smlal reads by lane.
constexpr int kTileRows = 6, kTilePanels = 1;

struct F {
  float32x4_t a, b, c, d;
};
struct I {
  int32x4_t a, b, c, d;
};
struct W {
  int16x8x2_t low, high;  // lanes 0-7 and 8-15; val[0] has the first of each pair
};
using Pair = int16x4_t;

#define ROWMILL_EACH(f, x) {f(x.a), f(x.b), f(x.c), f(x.d)}
#define ROWMILL_EACH_2(f, x, y) {f(x.a, y.a), f(x.b, y.b), f(x.c, y.c), f(x.d, y.d)}
#define ROWMILL_EACH_3(f, x, y, z) \
  {f(x.a, y.a, z.a), f(x.b, y.b, z.b), f(x.c, y.c, z.c), f(x.d, y.d, z.d)}

ROWMILL_INLINE F splat(float x) {
  const float32x4_t four = vdupq_n_f32(x);
  return {four, four, four, four};
}
ROWMILL_INLINE F load(const float* p) {
  return {vld1q_f32(p), vld1q_f32(p + 4), vld1q_f32(p + 8), vld1q_f32(p + 12)};
}
ROWMILL_INLINE void store(float* p, F x) {
  vst1q_f32(p, x.a);
  vst1q_f32(p + 4, x.b);
  vst1q_f32(p + 8, x.c);
  vst1q_f32(p + 12, x.d);
}
ROWMILL_INLINE F add(F x, F y) { return ROWMILL_EACH_2(vaddq_f32, x, y); }
ROWMILL_INLINE F sub(F x, F y) { return ROWMILL_EACH_2(vsubq_f32, x, y); }
ROWMILL_INLINE F mul(F x, F y) { return ROWMILL_EACH_2(vmulq_f32, x, y); }
ROWMILL_INLINE F div(F x, F y) { return ROWMILL_EACH_2(vdivq_f32, x, y); }
ROWMILL_INLINE F max(F x, F y) { return ROWMILL_EACH_2(vmaxq_f32, x, y); }
ROWMILL_INLINE F mul_add(F x, F y, F z) { return ROWMILL_EACH_3(vfmaq_f32, z, x, y); }
ROWMILL_INLINE F magnitude(F x) { return ROWMILL_EACH(vabsq_f32, x); }
ROWMILL_INLINE float sum_of(F x) {
  return vaddvq_f32(vaddq_f32(vaddq_f32(x.a, x.b), vaddq_f32(x.c, x.d)));
}
ROWMILL_INLINE float max_of(F x) {
  return vmaxvq_f32(vmaxq_f32(vmaxq_f32(x.a, x.b), vmaxq_f32(x.c, x.d)));
}

ROWMILL_INLINE float32x4_t first_of_four(int count, float32x4_t x, float32x4_t others) {
  const int32_t lanes[] = {0, 1, 2, 3};
  return vbslq_f32(vcgtq_s32(vdupq_n_s32(count), vld1q_s32(lanes)), x, others);
}
ROWMILL_INLINE F first_lanes(int count, F x, F others) {
  return {first_of_four(count, x.a, others.a), first_of_four(count - 4, x.b, others.b),
          first_of_four(count - 8, x.c, others.c), first_of_four(count - 12, x.d, others.d)};
}
ROWMILL_INLINE float32x4_t four_if_at_least(float32x4_t key, float32x4_t least, float32x4_t x) {
  return vbslq_f32(vcgeq_f32(key, least), x, vdupq_n_f32(0));
}
ROWMILL_INLINE F if_at_least(F key, F least, F x) {
  return ROWMILL_EACH_3(four_if_at_least, key, least, x);
}
ROWMILL_INLINE int store_between(float* p, F x, F low, F high) {
  const float from = vgetq_lane_f32(low.a, 0), to = vgetq_lane_f32(high.a, 0);
  float lanes[kLanes];
  store(lanes, x);
  int kept = 0;
  for (const float lane : lanes) {
    p[kept] = lane;
    kept += (lane >= from) & (lane < to);
  }
  return kept;
}

ROWMILL_INLINE F in_exponent_range(F x) {
  const F above = max(x, splat(-127.0f)), top = splat(127.0f);
  return ROWMILL_EACH_2(vminq_f32, above, top);
}
ROWMILL_INLINE F fraction(F x) { return sub(x, ROWMILL_EACH(vrndmq_f32, x)); }
ROWMILL_INLINE float32x4_t whole_power(float32x4_t x) {
  return vreinterpretq_f32_s32(vshlq_n_s32(vaddq_s32(vcvtmq_s32_f32(x), vdupq_n_s32(127)), 23));
}
ROWMILL_INLINE F times_whole_power(F y, F x) { return mul(y, ROWMILL_EACH(whole_power, x)); }

ROWMILL_INLINE I no_sums() {
  const int32x4_t zero = vdupq_n_s32(0);
  return {zero, zero, zero, zero};
}
ROWMILL_INLINE F to_float(I x) { return ROWMILL_EACH(vcvtq_f32_s32, x); }
ROWMILL_INLINE W load_pairs(const Word* p) {
  const auto* values = reinterpret_cast<const int16_t*>(p);
  return {vld2q_s16(values), vld2q_s16(values + 16)};
}
ROWMILL_INLINE void store_pairs(Word* p, W x) {
  vst2q_s16(reinterpret_cast<int16_t*>(p), x.low);
  vst2q_s16(reinterpret_cast<int16_t*>(p) + 16, x.high);
}
ROWMILL_INLINE W widen_pairs(const char* p) {
  const int8x16x2_t x = vld2q_s8(reinterpret_cast<const int8_t*>(p));
  return {{{vmovl_s8(vget_low_s8(x.val[0])), vmovl_s8(vget_low_s8(x.val[1]))}},
          {{vmovl_high_s8(x.val[0]), vmovl_high_s8(x.val[1])}}};
}
ROWMILL_INLINE Pair splat_pair(const Word* p) {
  return vreinterpret_s16_s32(vdup_n_s32(bits<int32_t>(*p)));
}
ROWMILL_INLINE int32x4_t dot_low(int32x4_t sums, int16x8x2_t w, Pair x) {
  sums = vmlal_lane_s16(sums, vget_low_s16(w.val[0]), x, 0);
  return vmlal_lane_s16(sums, vget_low_s16(w.val[1]), x, 1);
}
ROWMILL_INLINE int32x4_t dot_high(int32x4_t sums, int16x8x2_t w, Pair x) {
  return vmlal_high_lane_s16(vmlal_high_lane_s16(sums, w.val[0], x, 0), w.val[1], x, 1);
}
ROWMILL_INLINE I dot(I sums, W w, Pair x) {
  return {dot_low(sums.a, w.low, x), dot_high(sums.b, w.low, x), dot_low(sums.c, w.high, x),
          dot_high(sums.d, w.high, x)};
}
ROWMILL_INLINE int16x8_t rounded(float32x4_t a, float32x4_t b) {
  return vcombine_s16(vqmovn_s32(vcvtnq_s32_f32(a)), vqmovn_s32(vcvtnq_s32_f32(b)));
}
ROWMILL_INLINE void store_rounded(Word* p, F x, F y) {
  auto* values = reinterpret_cast<int16_t*>(p);
  vst1q_s16(values, rounded(x.a, x.b));
  vst1q_s16(values + 8, rounded(x.c, x.d));
  vst1q_s16(values + 16, rounded(y.a, y.b));
  vst1q_s16(values + 24, rounded(y.c, y.d));
}

#if defined(ROWMILL_DOT)
#define ROWMILL_BYTES
#if defined(ROWMILL_I8MM)
constexpr ByteLayout kByteLayout = {8, 0};
#else
constexpr ByteLayout kByteLayout = {4, 0};
#endif
struct Q {
  int8x16_t a, b, c, d;  // signed
};
using Quad = int8x8_t;  // in lane 0

ROWMILL_INLINE float32x4_t halves_swapped(float32x4_t x) { return vextq_f32(x, x, 2); }
template <int Distance>
ROWMILL_INLINE F swapped(F x) {
  if constexpr (Distance == 1) return ROWMILL_EACH(vrev64q_f32, x);
  if constexpr (Distance == 2) return ROWMILL_EACH(halves_swapped, x);
  return Distance == 4 ? F{x.b, x.a, x.d, x.c} : F{x.c, x.d, x.a, x.b};
}
ROWMILL_INLINE I splat_sums(int32_t x) {
  const int32x4_t four = vdupq_n_s32(x);
  return {four, four, four, four};
}
ROWMILL_INLINE int32_t sum_of(I x) {
  return vaddvq_s32(vaddq_s32(vaddq_s32(x.a, x.b), vaddq_s32(x.c, x.d)));
}
ROWMILL_INLINE Q load_quads(const char* p) {
  const auto* bytes = reinterpret_cast<const int8_t*>(p);
  return {vld1q_s8(bytes), vld1q_s8(bytes + 16), vld1q_s8(bytes + 32), vld1q_s8(bytes + 48)};
}
ROWMILL_INLINE Quad splat_quad(const Word* p) {
  return vreinterpret_s8_s32(vdup_n_s32(bits<int32_t>(*p)));
}
ROWMILL_INLINE I dot_quads(I sums, Q w, Quad x) {
  return {vdotq_lane_s32(sums.a, w.a, x, 0), vdotq_lane_s32(sums.b, w.b, x, 0),
          vdotq_lane_s32(sums.c, w.c, x, 0), vdotq_lane_s32(sums.d, w.d, x, 0)};
}
ROWMILL_INLINE I store_bytes(Word* p, const F* x, I sums) {
  for (int index = 0; index < 4; ++index) {
    const F y = x[index];
    vst1q_s8(reinterpret_cast<int8_t*>(p) + index * kLanes,
             vcombine_s8(vqmovn_s16(rounded(y.a, y.b)), vqmovn_s16(rounded(y.c, y.d))));
  }
  return sums;
}

constexpr float kLargestShare = 127;  // both sides of sdot are signed
ROWMILL_INLINE I dot_shares(I sums, Q values, Quad shares) {
  return dot_quads(sums, values, shares);
}
ROWMILL_INLINE void store_shares(Word* p, const F* x) { store_bytes(p, x, no_sums()); }
#endif

#if defined(ROWMILL_I8MM)
#define ROWMILL_OWN_BYTE_TILE
// As the ByteTile of kernels/bytes.h. An smmla multiplies 8 inputs of two rows by two columns, so 6
// rows of 16 columns take 24 registers, which leaves 3 for the inputs and 5 for weights.
template <int Rows, int Panels>
struct ByteTile {
  static_assert(Panels == 1);
  static constexpr int kPairs = (Rows + 1) / 2;
  int32x4_t pairs[kPairs][kLanes / 2];

  ROWMILL_INLINE void start(int row, int32_t) {
    ROWMILL_UNROLL for (int at = 0; at < kLanes / 2; ++at) pairs[row / 2][at] = vdupq_n_s32(0);
  }

  ROWMILL_INLINE void step(const Word* x, int stride, const char* weights, size_t) {
    int8x16_t left[kPairs];
    ROWMILL_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
      const Word *first = x + 2 * pair * stride, *second = first + (2 * pair + 1 < Rows) * stride;
      left[pair] = vcombine_s8(vld1_s8(reinterpret_cast<const int8_t*>(first)),
                               vld1_s8(reinterpret_cast<const int8_t*>(second)));
    }
    ROWMILL_UNROLL for (int at = 0; at < kLanes / 2; ++at) {
      const int8x16_t right = vld1q_s8(reinterpret_cast<const int8_t*>(weights) + 16 * at);
      ROWMILL_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
        pairs[pair][at] = vmmlaq_s32(pairs[pair][at], left[pair], right);
      }
    }
  }

  ROWMILL_INLINE I sums(int row, int) const {
    const auto four = [&](int at) {
      const int32x4_t a = pairs[row / 2][at], b = pairs[row / 2][at + 1];
      return row % 2 ? vcombine_s32(vget_high_s32(a), vget_high_s32(b))
                     : vcombine_s32(vget_low_s32(a), vget_low_s32(b));
    };
    return {four(0), four(2), four(4), four(6)};
  }
};
#endif

}  // namespace
}  // namespace rowmill

#include "simd/codes/neon.h"
