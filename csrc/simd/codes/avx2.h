// The vocabulary of kernels/blocks.h, which simd/codes/portable.h explains, for AVX2.
#pragma once

namespace rowmill {
namespace {

using Codes = I;
using Inputs = __m256i;
using Partial = I;
constexpr bool kSignedCodes = false;

ROWMILL_INLINE Codes load_codes(const void* p) { return load_pairs(static_cast<const Word*>(p)); }
ROWMILL_INLINE void store_codes(void* p, Codes x) { store_pairs(static_cast<Word*>(p), x); }
ROWMILL_INLINE __m256i half_bit_field(__m256i x, int from, int count, int to) {
  if (from > to) x = _mm256_srli_epi16(x, from - to);
  if (from < to) x = _mm256_slli_epi16(x, to - from);
  return _mm256_and_si256(x, _mm256_set1_epi8(static_cast<char>(((1 << count) - 1) << to)));
}
ROWMILL_INLINE Codes bit_field(Codes x, int from, int count, int to) {
  return {half_bit_field(x.a, from, count, to), half_bit_field(x.b, from, count, to)};
}
ROWMILL_INLINE Codes either(Codes x, Codes y) {
  return {_mm256_or_si256(x.a, y.a), _mm256_or_si256(x.b, y.b)};
}
ROWMILL_INLINE Codes look_up(const uint8_t* table, Codes x) {
  const __m256i entries =
      _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(table)));
  return {_mm256_shuffle_epi8(entries, x.a), _mm256_shuffle_epi8(entries, x.b)};
}
ROWMILL_INLINE Codes centred(Codes x, int) { return x; }
ROWMILL_INLINE Inputs splat_inputs(const Word* p) { return splat_pair(p); }

#if defined(ROWMILL_VNNI)
constexpr bool kNarrowPartials = false;
ROWMILL_INLINE Partial origin_of(float origin, const Word* pair, int centre) {
  __m256i start = _mm256_castps_si256(_mm256_set1_ps(origin));
  if (centre)
    start = dot_eight(start, splat_pair(pair), _mm256_set1_epi16(static_cast<short>(centre)));
  return {start, start};
}
ROWMILL_INLINE F as_floats(Partial sums) {
  return {_mm256_castsi256_ps(sums.a), _mm256_castsi256_ps(sums.b)};
}
ROWMILL_INLINE Partial dot_codes(Partial sums, Codes w, Inputs x) { return dot_quads(sums, w, x); }
ROWMILL_INLINE Partial dot_codes(Codes w, Inputs x) { return dot_quads(no_sums(), w, x); }
ROWMILL_INLINE F whole(Partial sums) { return to_float(sums); }
#else
constexpr bool kNarrowPartials = true;
ROWMILL_INLINE Partial offset_by(const Word* pair, int centre) {
  const __m256i by = _mm256_set1_epi16(static_cast<short>(centre));
  const __m256i offset = _mm256_mullo_epi16(splat_pair(pair), by);
  return {offset, offset};
}
ROWMILL_INLINE __m256i dot_eight_codes(__m256i sums, __m256i w, __m256i x) {
#if defined(__GNUC__)  // left to itself, GCC hoists the products, and spills the sums
  __m256i product;
  asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+x"(sums), "=&x"(product) : "x"(w), "x"(x));
  return sums;
#else
  return _mm256_add_epi16(sums, _mm256_maddubs_epi16(w, x));
#endif
}
ROWMILL_INLINE Partial dot_codes(Partial sums, Codes w, Inputs x) {
  return {dot_eight_codes(sums.a, w.a, x), dot_eight_codes(sums.b, w.b, x)};
}
ROWMILL_INLINE Partial dot_codes(Codes w, Inputs x) {
  return {_mm256_maddubs_epi16(w.a, x), _mm256_maddubs_epi16(w.b, x)};
}
ROWMILL_INLINE F whole(Partial sums) {
  const __m256i ones = _mm256_set1_epi16(1);
  return to_float({_mm256_madd_epi16(sums.a, ones), _mm256_madd_epi16(sums.b, ones)});
}
#endif

ROWMILL_INLINE F load_halves(const char* p) {
  const auto* halves = reinterpret_cast<const __m128i*>(p);
  return {_mm256_cvtph_ps(_mm_loadu_si128(halves)), _mm256_cvtph_ps(_mm_loadu_si128(halves + 1))};
}
ROWMILL_INLINE __m128i eight_bytes(const char* p) {
  return _mm_loadl_epi64(reinterpret_cast<const __m128i*>(p));
}
ROWMILL_INLINE F load_int8(const char* p) {
  return to_float({_mm256_cvtepi8_epi32(eight_bytes(p)), _mm256_cvtepi8_epi32(eight_bytes(p + 8))});
}
ROWMILL_INLINE __m256 eight_powers(const char* p) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu8_epi32(eight_bytes(p)), 23));
}
ROWMILL_INLINE F load_powers(const char* p) { return {eight_powers(p), eight_powers(p + 8)}; }
ROWMILL_INLINE F least(F x, F y) { return {_mm256_min_ps(x.a, y.a), _mm256_min_ps(x.b, y.b)}; }

}  // namespace
}  // namespace rowmill
