// The vocabulary of kernels/blocks.h, which simd/codes/portable.h explains, for NEON.
#pragma once

namespace rowmill {
namespace {

struct Codes {
  int8x16_t a, b, c, d;
};
using Inputs = int8x16_t;
using Partial = I;
constexpr bool kSignedCodes = true, kNarrowPartials = false;

ROWMILL_INLINE Codes load_codes(const void* p) {
  const auto* bytes = static_cast<const int8_t*>(p);
  return {vld1q_s8(bytes), vld1q_s8(bytes + 16), vld1q_s8(bytes + 32), vld1q_s8(bytes + 48)};
}
ROWMILL_INLINE void store_codes(void* p, Codes x) {
  auto* bytes = static_cast<int8_t*>(p);
  vst1q_s8(bytes, x.a);
  vst1q_s8(bytes + 16, x.b);
  vst1q_s8(bytes + 32, x.c);
  vst1q_s8(bytes + 48, x.d);
}
ROWMILL_INLINE Codes bit_field(Codes x, int from, int count, int to) {
  const auto sixteen = [&](int8x16_t some) {
    uint8x16_t own = vreinterpretq_u8_s8(some);
    if (from != to) own = vshlq_u8(own, vdupq_n_s8(static_cast<int8_t>(to - from)));
    if (from + count < 8 || to > 0) {
      own = vandq_u8(own, vdupq_n_u8(static_cast<uint8_t>(((1 << count) - 1) << to)));
    }
    return vreinterpretq_s8_u8(own);
  };
  return ROWMILL_EACH(sixteen, x);
}
ROWMILL_INLINE Codes either(Codes x, Codes y) { return ROWMILL_EACH_2(vorrq_s8, x, y); }
ROWMILL_INLINE Codes look_up(const uint8_t* table, Codes x) {
  const int8x16_t entries = vreinterpretq_s8_u8(vld1q_u8(table));
  const auto sixteen = [&](int8x16_t at) { return vqtbl1q_s8(entries, vreinterpretq_u8_s8(at)); };
  return ROWMILL_EACH(sixteen, x);
}
ROWMILL_INLINE Codes centred(Codes x, int centre) {
  const uint8x16_t by = vdupq_n_u8(static_cast<uint8_t>(centre));
  const auto sixteen = [&](int8x16_t some) {
    return vreinterpretq_s8_u8(vsubq_u8(vreinterpretq_u8_s8(some), by));
  };
  return ROWMILL_EACH(sixteen, x);
}
ROWMILL_INLINE Inputs splat_inputs(const Word* p) {
  return vreinterpretq_s8_s32(vdupq_n_s32(bits<int32_t>(*p)));
}

ROWMILL_INLINE int32x4_t dot_four_codes(int32x4_t sums, int8x16_t w, Inputs x) {
#if defined(ROWMILL_DOT)
  return vdotq_s32(sums, w, x);
#else
  const int16x8_t low = vmull_s8(vget_low_s8(w), vget_low_s8(x));
  return vpadalq_s16(sums, vpaddq_s16(low, vmull_high_s8(w, x)));
#endif
}
ROWMILL_INLINE Partial offset_by(const Word*, int) { return no_sums(); }
ROWMILL_INLINE Partial dot_codes(Partial sums, Codes w, Inputs x) {
  return {dot_four_codes(sums.a, w.a, x), dot_four_codes(sums.b, w.b, x),
          dot_four_codes(sums.c, w.c, x), dot_four_codes(sums.d, w.d, x)};
}
ROWMILL_INLINE Partial dot_codes(Codes w, Inputs x) { return dot_codes(no_sums(), w, x); }
ROWMILL_INLINE F whole(Partial sums) { return to_float(sums); }

ROWMILL_INLINE float32x4_t four_halves(const char* p) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(reinterpret_cast<const uint16_t*>(p))));
}
ROWMILL_INLINE F load_halves(const char* p) {
  return {four_halves(p), four_halves(p + 8), four_halves(p + 16), four_halves(p + 24)};
}
ROWMILL_INLINE I sixteen_int8(const char* p) {
  const int8x16_t bytes = vld1q_s8(reinterpret_cast<const int8_t*>(p));
  const int16x8_t low = vmovl_s8(vget_low_s8(bytes)), high = vmovl_high_s8(bytes);
  return {vmovl_s16(vget_low_s16(low)), vmovl_high_s16(low), vmovl_s16(vget_low_s16(high)),
          vmovl_high_s16(high)};
}
ROWMILL_INLINE F load_int8(const char* p) { return to_float(sixteen_int8(p)); }
ROWMILL_INLINE float32x4_t four_powers(int32x4_t x) {  // the extended sign lands in the sign bit
  return vabsq_f32(vreinterpretq_f32_s32(vshlq_n_s32(x, 23)));
}
ROWMILL_INLINE F load_powers(const char* p) {
  const I fields = sixteen_int8(p);
  return ROWMILL_EACH(four_powers, fields);
}
ROWMILL_INLINE F least(F x, F y) { return ROWMILL_EACH_2(vminq_f32, x, y); }

}  // namespace
}  // namespace rowmill
