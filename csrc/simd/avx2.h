// AVX2 with FMA, and with AVX-VNNI if ROWMILL_VNNI is defined: a vector is two registers.
#pragma once

#include <immintrin.h>

#include "simd/common.h"

namespace rowmill {
namespace {

// All 16 registers: 12 sums, 2 of weights, 1 input and 1 product.
constexpr int kTileRows = 6, kTilePanels = 1;

struct F {
  __m256 a, b;
};
struct I {
  __m256i a, b;
};
using W = I;
using Pair = __m256i;

ROWMILL_INLINE F splat(float x) { return {_mm256_set1_ps(x), _mm256_set1_ps(x)}; }
ROWMILL_INLINE F load(const float* p) { return {_mm256_loadu_ps(p), _mm256_loadu_ps(p + 8)}; }
ROWMILL_INLINE void store(float* p, F x) {
  _mm256_storeu_ps(p, x.a);
  _mm256_storeu_ps(p + 8, x.b);
}
ROWMILL_INLINE F add(F x, F y) { return {_mm256_add_ps(x.a, y.a), _mm256_add_ps(x.b, y.b)}; }
ROWMILL_INLINE F sub(F x, F y) { return {_mm256_sub_ps(x.a, y.a), _mm256_sub_ps(x.b, y.b)}; }
ROWMILL_INLINE F mul(F x, F y) { return {_mm256_mul_ps(x.a, y.a), _mm256_mul_ps(x.b, y.b)}; }
ROWMILL_INLINE F div(F x, F y) { return {_mm256_div_ps(x.a, y.a), _mm256_div_ps(x.b, y.b)}; }
ROWMILL_INLINE F max(F x, F y) { return {_mm256_max_ps(x.a, y.a), _mm256_max_ps(x.b, y.b)}; }
ROWMILL_INLINE F mul_add(F x, F y, F z) {
  return {_mm256_fmadd_ps(x.a, y.a, z.a), _mm256_fmadd_ps(x.b, y.b, z.b)};
}
ROWMILL_INLINE F magnitude(F x) {
  const __m256 sign = _mm256_set1_ps(-0.0f);
  return {_mm256_andnot_ps(sign, x.a), _mm256_andnot_ps(sign, x.b)};
}
ROWMILL_INLINE float sum_of(F x) {
  const __m256 eight = _mm256_add_ps(x.a, x.b);
  const __m128 four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
  const __m128 two = _mm_add_ps(four, _mm_movehl_ps(four, four));
  return _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
}
ROWMILL_INLINE float max_of(F x) {
  const __m256 eight = _mm256_max_ps(x.a, x.b);
  const __m128 four = _mm_max_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
  const __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
  return _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)));
}

ROWMILL_INLINE __m256 first_of_eight(int count, __m256 x, __m256 others) {
  const __m256i lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
  const __m256i keep = _mm256_cmpgt_epi32(_mm256_set1_epi32(count), lanes);
  return _mm256_blendv_ps(others, x, _mm256_castsi256_ps(keep));
}
ROWMILL_INLINE F first_lanes(int count, F x, F others) {
  return {first_of_eight(count, x.a, others.a), first_of_eight(count - 8, x.b, others.b)};
}
ROWMILL_INLINE F if_at_least(F key, F least, F x) {
  return {_mm256_and_ps(_mm256_cmp_ps(key.a, least.a, _CMP_GE_OQ), x.a),
          _mm256_and_ps(_mm256_cmp_ps(key.b, least.b, _CMP_GE_OQ), x.b)};
}

// For each mask of 8 lanes, the lanes that it keeps, moved to the front.
struct Gathers {
  unsigned char lanes[256][8] = {};
  constexpr Gathers() {
    for (int mask = 0; mask < 256; ++mask)
      for (int lane = 0, kept = 0; lane < 8; ++lane)
        if (mask >> lane & 1) lanes[mask][kept++] = static_cast<unsigned char>(lane);
  }
};
constexpr Gathers kGathers;

ROWMILL_INLINE int store_eight_between(float* p, __m256 x, __m256 low, __m256 high) {
  const int keep = _mm256_movemask_ps(
      _mm256_and_ps(_mm256_cmp_ps(x, low, _CMP_GE_OQ), _mm256_cmp_ps(x, high, _CMP_LT_OQ)));
  const __m128i lanes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(kGathers.lanes[keep]));
  _mm256_storeu_ps(p, _mm256_permutevar8x32_ps(x, _mm256_cvtepu8_epi32(lanes)));
  return _mm_popcnt_u32(keep);
}
ROWMILL_INLINE int store_between(float* p, F x, F low, F high) {
  const int kept = store_eight_between(p, x.a, low.a, high.a);
  return kept + store_eight_between(p + kept, x.b, low.b, high.b);
}

// At -127 the exponent's field is 0, and so is the power. NaN passes through.
ROWMILL_INLINE F in_exponent_range(F x) {
  const F above = max(splat(-127.0f), x);
  const __m256 top = _mm256_set1_ps(127.0f);
  return {_mm256_min_ps(top, above.a), _mm256_min_ps(top, above.b)};
}
ROWMILL_INLINE F fraction(F x) { return sub(x, {_mm256_floor_ps(x.a), _mm256_floor_ps(x.b)}); }
ROWMILL_INLINE __m256 whole_power(__m256 x) {
  const __m256i whole = _mm256_cvtps_epi32(_mm256_floor_ps(x));
  const __m256i field = _mm256_add_epi32(whole, _mm256_set1_epi32(127));
  return _mm256_castsi256_ps(_mm256_slli_epi32(field, 23));
}
ROWMILL_INLINE F times_whole_power(F y, F x) {
  return mul(y, {whole_power(x.a), whole_power(x.b)});
}

ROWMILL_INLINE I no_sums() { return {_mm256_setzero_si256(), _mm256_setzero_si256()}; }
ROWMILL_INLINE F to_float(I x) { return {_mm256_cvtepi32_ps(x.a), _mm256_cvtepi32_ps(x.b)}; }
ROWMILL_INLINE W load_pairs(const Word* p) {
  const auto* halves = reinterpret_cast<const __m256i*>(p);
  return {_mm256_loadu_si256(halves), _mm256_loadu_si256(halves + 1)};
}
ROWMILL_INLINE void store_pairs(Word* p, W x) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(p), x.a);
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(p) + 1, x.b);
}
ROWMILL_INLINE W widen_pairs(const char* p) {
  const auto* halves = reinterpret_cast<const __m128i*>(p);
  return {_mm256_cvtepi8_epi16(_mm_loadu_si128(halves)),
          _mm256_cvtepi8_epi16(_mm_loadu_si128(halves + 1))};
}
ROWMILL_INLINE Pair splat_pair(const Word* p) { return _mm256_set1_epi32(bits<int32_t>(*p)); }
ROWMILL_INLINE __m256i dot_eight(__m256i sums, __m256i w, __m256i x) {
#if defined(__GNUC__) && defined(ROWMILL_REAL_VNNI)
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(w), "x"(x));
  return sums;
#elif defined(ROWMILL_REAL_VNNI)
  return _mm256_dpwssd_avx_epi32(sums, w, x);
#elif defined(__GNUC__)  // left to itself, GCC hoists the products, and spills the sums
  __m256i product;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sums), "=&x"(product) : "x"(w), "x"(x));
  return sums;
#else
  return _mm256_add_epi32(sums, _mm256_madd_epi16(w, x));
#endif
}
ROWMILL_INLINE I dot(I sums, W w, Pair x) {
  return {dot_eight(sums.a, w.a, x), dot_eight(sums.b, w.b, x)};
}
ROWMILL_INLINE __m256i rounded(F x) {
  const __m256i packed = _mm256_packs_epi32(_mm256_cvtps_epi32(x.a), _mm256_cvtps_epi32(x.b));
  return _mm256_permute4x64_epi64(packed, 0xD8);
}
ROWMILL_INLINE void store_rounded(Word* p, F a, F b) { store_pairs(p, {rounded(a), rounded(b)}); }

#if defined(ROWMILL_VNNI)
#define ROWMILL_BYTES
constexpr ByteLayout kByteLayout = {4, 128};
using Q = I;  // unsigned
using Quad = __m256i;

template <int Distance>
ROWMILL_INLINE __m256 eight_swapped(__m256 x) {
  if constexpr (Distance == 4) return _mm256_permute2f128_ps(x, x, 1);
  return _mm256_permute_ps(x, Distance == 1 ? 0xB1 : 0x4E);
}
template <int Distance>
ROWMILL_INLINE F swapped(F x) {
  if constexpr (Distance == 8) return {x.b, x.a};
  return {eight_swapped<Distance>(x.a), eight_swapped<Distance>(x.b)};
}
ROWMILL_INLINE I splat_sums(int32_t x) { return {_mm256_set1_epi32(x), _mm256_set1_epi32(x)}; }
ROWMILL_INLINE int32_t sum_of(I x) {
  const __m256i eight = _mm256_add_epi32(x.a, x.b);
  const __m128i four =
      _mm_add_epi32(_mm256_castsi256_si128(eight), _mm256_extracti128_si256(eight, 1));
  const __m128i two = _mm_add_epi32(four, _mm_shuffle_epi32(four, 0x4E));
  return _mm_cvtsi128_si32(_mm_add_epi32(two, _mm_shuffle_epi32(two, 0xB1)));
}
ROWMILL_INLINE Q load_quads(const char* p) { return load_pairs(reinterpret_cast<const Word*>(p)); }
ROWMILL_INLINE Quad splat_quad(const Word* p) { return splat_pair(p); }
ROWMILL_INLINE __m256i dot_eight_quads(__m256i sums, __m256i w, __m256i x) {
#if !defined(ROWMILL_REAL_VNNI)  // the even bytes and then the odd ones, as int16
  const __m256i even = _mm256_srai_epi16(_mm256_slli_epi16(x, 8), 8);
  sums = dot_eight(sums, _mm256_and_si256(w, _mm256_set1_epi16(0xFF)), even);
  return dot_eight(sums, _mm256_srli_epi16(w, 8), _mm256_srai_epi16(x, 8));
#elif defined(__GNUC__)
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(w), "x"(x));
  return sums;
#else
  return _mm256_dpbusd_avx_epi32(sums, w, x);
#endif
}
ROWMILL_INLINE I dot_quads(I sums, Q w, Quad x) {
  return {dot_eight_quads(sums.a, w.a, x), dot_eight_quads(sums.b, w.b, x)};
}
ROWMILL_INLINE __m256i bytes_of(F x, F y) {
  return _mm256_permute4x64_epi64(_mm256_packs_epi16(rounded(x), rounded(y)), 0xD8);
}
ROWMILL_INLINE I store_bytes(Word* p, const F* x, I sums) {
  const I bytes = {bytes_of(x[0], x[1]), bytes_of(x[2], x[3])};
  const __m256i offset = _mm256_set1_epi8(-128);
  store_pairs(p, bytes);
  return {dot_eight_quads(sums.a, offset, bytes.a), dot_eight_quads(sums.b, offset, bytes.b)};
}

constexpr float kLargestShare = 255;
ROWMILL_INLINE I dot_shares(I sums, Q values, Quad shares) {
  return {dot_eight_quads(sums.a, shares, values.a), dot_eight_quads(sums.b, shares, values.b)};
}
ROWMILL_INLINE __m256i shares_of(F x, F y) {
  return _mm256_permute4x64_epi64(_mm256_packus_epi16(rounded(x), rounded(y)), 0xD8);
}
ROWMILL_INLINE void store_shares(Word* p, const F* x) {
  store_pairs(p, {shares_of(x[0], x[1]), shares_of(x[2], x[3])});
}
#endif

}  // namespace
}  // namespace rowmill

#include "simd/codes/avx2.h"
