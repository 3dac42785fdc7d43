// AVX-512, with VNNI if ROWMILL_VNNI is defined: a vector is one register.
#pragma once

#include <immintrin.h>

#include "simd/common.h"

namespace rowmill {
namespace {

// Of 32 registers, 24 hold sums: 12 cycles of work for two ports, well past vpdpwssd's latency.
// Of the shapes with that many, 6 x 4 has the fewest loads, and measured 10% faster than 12 x 2.
// That leaves 4 for weights, 1 for the input, and without VNNI 1 for the product.
constexpr int kTileRows = 6, kTilePanels = 4;

using F = __m512;
using I = __m512i;
using W = __m512i;
using Pair = __m512i;

ROWMILL_INLINE F splat(float x) { return _mm512_set1_ps(x); }
ROWMILL_INLINE F load(const float* p) { return _mm512_loadu_ps(p); }
ROWMILL_INLINE void store(float* p, F x) { _mm512_storeu_ps(p, x); }
ROWMILL_INLINE F add(F a, F b) { return _mm512_add_ps(a, b); }
ROWMILL_INLINE F sub(F a, F b) { return _mm512_sub_ps(a, b); }
ROWMILL_INLINE F mul(F a, F b) { return _mm512_mul_ps(a, b); }
ROWMILL_INLINE F div(F a, F b) { return _mm512_div_ps(a, b); }
ROWMILL_INLINE F mul_add(F a, F b, F c) { return _mm512_fmadd_ps(a, b, c); }
ROWMILL_INLINE F max(F a, F b) { return _mm512_max_ps(a, b); }
ROWMILL_INLINE F magnitude(F x) { return _mm512_abs_ps(x); }
ROWMILL_INLINE float sum_of(F x) { return _mm512_reduce_add_ps(x); }
ROWMILL_INLINE float max_of(F x) { return _mm512_reduce_max_ps(x); }

ROWMILL_INLINE F first_lanes(int count, F x, F others) {
  return _mm512_mask_mov_ps(others, static_cast<__mmask16>((1u << count) - 1), x);
}
ROWMILL_INLINE F if_at_least(F key, F least, F x) {
  return _mm512_maskz_mov_ps(_mm512_cmp_ps_mask(key, least, _CMP_GE_OQ), x);
}
// Writes the lanes in [low, high), then rubbish up to 16 floats. Returns how many there were.
ROWMILL_INLINE int store_between(float* p, F x, F low, F high) {
  const __mmask16 keep =
      _mm512_mask_cmp_ps_mask(_mm512_cmp_ps_mask(x, low, _CMP_GE_OQ), x, high, _CMP_LT_OQ);
  store(p, _mm512_mask_compress_ps(x, keep, x));
  return _mm_popcnt_u32(keep);
}

// 2^x is times_whole_power(2^fraction(x), x).
ROWMILL_INLINE F in_exponent_range(F x) { return x; }
ROWMILL_INLINE F fraction(F x) {
  return _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
}
ROWMILL_INLINE F times_whole_power(F y, F x) { return _mm512_scalef_ps(y, x); }

ROWMILL_INLINE I no_sums() { return _mm512_setzero_si512(); }
ROWMILL_INLINE F to_float(I x) {
#if defined(__GNUC__)  // or GCC keeps a second copy of each sum, in the intrinsic's own type
  asm("" : "+v"(x));
#endif
  return _mm512_cvtepi32_ps(x);
}
ROWMILL_INLINE W load_pairs(const Word* p) { return _mm512_loadu_si512(p); }
ROWMILL_INLINE void store_pairs(Word* p, W x) { _mm512_storeu_si512(p, x); }
ROWMILL_INLINE W widen_pairs(const char* p) {
  return _mm512_cvtepi8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(p)));
}
ROWMILL_INLINE Pair splat_pair(const Word* p) { return _mm512_set1_epi32(bits<int32_t>(*p)); }
ROWMILL_INLINE I dot(I sums, W w, Pair x) {
// Given the intrinsics, GCC copies every sum in and out of its register, or spills it.
#if defined(__GNUC__) && defined(ROWMILL_REAL_VNNI)
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(w), "v"(x));
  return sums;
#elif defined(__GNUC__)
  I product;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sums), "=&v"(product) : "v"(w), "v"(x));
  return sums;
#elif defined(ROWMILL_REAL_VNNI)
  return _mm512_dpwssd_epi32(sums, w, x);
#else
  return _mm512_add_epi32(sums, _mm512_madd_epi16(w, x));
#endif
}
// Rounds 32 floats to int16.
ROWMILL_INLINE void store_rounded(Word* p, F a, F b) {
  const __m512i packed = _mm512_packs_epi32(_mm512_cvtps_epi32(a), _mm512_cvtps_epi32(b));
  store_pairs(p, _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), packed));
}

#if defined(ROWMILL_VNNI)
#define ROWMILL_BYTES
constexpr ByteLayout kByteLayout = {4, 128};
using Q = __m512i;  // unsigned
using Quad = __m512i;

// Lane i gets lane i ^ Distance.
template <int Distance>
ROWMILL_INLINE F swapped(F x) {
  if constexpr (Distance == 1) return _mm512_permute_ps(x, 0xB1);
  if constexpr (Distance == 2) return _mm512_permute_ps(x, 0x4E);
  return _mm512_shuffle_f32x4(x, x, Distance == 4 ? 0xB1 : 0x4E);
}
ROWMILL_INLINE I splat_sums(int32_t x) { return _mm512_set1_epi32(x); }
ROWMILL_INLINE int32_t sum_of(I x) { return _mm512_reduce_add_epi32(x); }
ROWMILL_INLINE Q load_quads(const char* p) { return _mm512_loadu_si512(p); }
ROWMILL_INLINE Quad splat_quad(const Word* p) { return _mm512_set1_epi32(bits<int32_t>(*p)); }
ROWMILL_INLINE I dot_quads(I sums, Q w, Quad x) {
#if !defined(ROWMILL_REAL_VNNI)  // the even bytes and then the odd ones, as int16
  const __m512i even = _mm512_srai_epi16(_mm512_slli_epi16(x, 8), 8);
  sums = dot(sums, _mm512_and_si512(w, _mm512_set1_epi16(0xFF)), even);
  return dot(sums, _mm512_srli_epi16(w, 8), _mm512_srai_epi16(x, 8));
#elif defined(__GNUC__)
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(w), "v"(x));
  return sums;
#else
  return _mm512_dpbusd_epi32(sums, w, x);
#endif
}
ROWMILL_INLINE __m512i in_order(__m512i packed) {  // packing works on each quarter apart
  const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
  return _mm512_permutexvar_epi32(order, packed);
}
// Rounds 64 floats to int8. Returns `sums` plus the offset times those, spread over the lanes.
ROWMILL_INLINE I store_bytes(Word* p, const F* x, I sums) {
  const __m512i low = _mm512_packs_epi32(_mm512_cvtps_epi32(x[0]), _mm512_cvtps_epi32(x[1]));
  const __m512i high = _mm512_packs_epi32(_mm512_cvtps_epi32(x[2]), _mm512_cvtps_epi32(x[3]));
  const __m512i bytes = in_order(_mm512_packs_epi16(low, high));
  _mm512_storeu_si512(p, bytes);
  return dot_quads(sums, _mm512_set1_epi8(-128), bytes);
}

// A share is an attention weight, so it is never negative, and the other side can have the sign.
constexpr float kLargestShare = 255;
ROWMILL_INLINE I dot_shares(I sums, Q values, Quad shares) {
  return dot_quads(sums, shares, values);
}
ROWMILL_INLINE void store_shares(Word* p, const F* x) {
  const __m512i low = _mm512_packs_epi32(_mm512_cvtps_epi32(x[0]), _mm512_cvtps_epi32(x[1]));
  const __m512i high = _mm512_packs_epi32(_mm512_cvtps_epi32(x[2]), _mm512_cvtps_epi32(x[3]));
  _mm512_storeu_si512(p, in_order(_mm512_packus_epi16(low, high)));
}
#endif

}  // namespace
}  // namespace rowmill

#include "simd/codes/avx512.h"
