// The vocabulary of kernels/blocks.h, which simd/codes/portable.h explains, for AVX-512.
#pragma once

namespace rowmill {
namespace {

using Codes = __m512i;
using Inputs = __m512i;
using Partial = __m512i;
constexpr bool kSignedCodes = false;

ROWMILL_INLINE Codes load_codes(const void* p) { return _mm512_loadu_si512(p); }
ROWMILL_INLINE void store_codes(void* p, Codes x) { _mm512_storeu_si512(p, x); }
ROWMILL_INLINE Codes bit_field(Codes x, int from, int count, int to) {
  if (from > to) x = _mm512_srli_epi16(x, from - to);
  if (from < to) x = _mm512_slli_epi16(x, to - from);
  return _mm512_and_si512(x, _mm512_set1_epi8(static_cast<char>(((1 << count) - 1) << to)));
}
ROWMILL_INLINE Codes either(Codes a, Codes b) { return _mm512_or_si512(a, b); }
ROWMILL_INLINE Codes look_up(const uint8_t* table, Codes x) {
  const __m128i entries = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
  return _mm512_shuffle_epi8(_mm512_broadcast_i32x4(entries), x);
}
ROWMILL_INLINE Codes centred(Codes x, int) { return x; }
ROWMILL_INLINE Inputs splat_inputs(const Word* p) { return splat_pair(p); }

#if defined(ROWMILL_VNNI)
constexpr bool kNarrowPartials = false;
// The bits of `origin`, plus what `offset_by` gives.
ROWMILL_INLINE Partial origin_of(float origin, const Word* pair, int centre) {
  const I start = _mm512_castps_si512(splat(origin));
  return centre ? dot(start, splat_pair(pair), _mm512_set1_epi16(static_cast<short>(centre)))
                : start;
}
ROWMILL_INLINE F as_floats(Partial sums) {
#if defined(__GNUC__)  // as in `to_float`
  asm("" : "+v"(sums));
#endif
  return _mm512_castsi512_ps(sums);
}
ROWMILL_INLINE Partial dot_codes(Partial sums, Codes w, Inputs x) { return dot_quads(sums, w, x); }
ROWMILL_INLINE Partial dot_codes(Codes w, Inputs x) { return dot_quads(no_sums(), w, x); }
ROWMILL_INLINE F whole(Partial sums) { return to_float(sums); }
#else
constexpr bool kNarrowPartials = true;
ROWMILL_INLINE Partial offset_by(const Word* pair, int centre) {
  return _mm512_mullo_epi16(splat_pair(pair), _mm512_set1_epi16(static_cast<short>(centre)));
}
ROWMILL_INLINE Partial dot_codes(Codes w, Inputs x) { return _mm512_maddubs_epi16(w, x); }
ROWMILL_INLINE Partial dot_codes(Partial sums, Codes w, Inputs x) {
#if defined(__GNUC__)  // left to itself, GCC hoists the products, and spills the sums
  Partial product;
  asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+v"(sums), "=&v"(product) : "v"(w), "v"(x));
  return sums;
#else
  return _mm512_add_epi16(sums, dot_codes(w, x));
#endif
}
ROWMILL_INLINE F whole(Partial sums) {
  return _mm512_cvtepi32_ps(_mm512_madd_epi16(sums, _mm512_set1_epi16(1)));
}
#endif

ROWMILL_INLINE F load_halves(const char* p) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(p)));
}
ROWMILL_INLINE F load_int8(const char* p) {
  const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(p));
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(bytes));
}
ROWMILL_INLINE F load_powers(const char* p) {
  const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(p));
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu8_epi32(bytes), 23));
}
ROWMILL_INLINE F least(F a, F b) { return _mm512_min_ps(a, b); }

}  // namespace
}  // namespace rowmill
