// Each header beside this one defines the same small vocabulary over 16 lanes:
//   F: floats    I: int32 sums    W: 16 pairs of int16    Pair: one pair, ready to multiply a W
// One that has an 8-bit product defines ROWMILL_BYTES, and adds
//   Q: 16 quads of bytes    Quad: one quad of bytes, ready to multiply a Q
// Each also gives the tile sizes that suit its registers. Everything has internal linkage, and no
// kernel uses the standard library's inline functions, so that no wide instruction leaks into
// shared code.
#pragma once

#include <math.h>
#include <string.h>

#include "kernels.h"

#if defined(__GNUC__)
#define ROWMILL_INLINE inline __attribute__((always_inline))
#define ROWMILL_APART __attribute__((noinline))
#else
#include <intrin.h>
#pragma fp_contract(off)  // before 2022, /fp:precise fuses
#define ROWMILL_INLINE __forceinline
#define ROWMILL_APART __declspec(noinline)
#endif

// Unrolled, a sanitizer's checks take minutes to compile.
#if defined(__GNUC__) && !defined(__SANITIZE_ADDRESS__)
#define ROWMILL_UNROLL _Pragma("GCC unroll 16")
#else
#define ROWMILL_UNROLL
#endif

// With ROWMILL_EMULATE_VNNI, older instructions give VNNI's exact results, for .ci/emulate-vnni.
#if defined(ROWMILL_VNNI) && !defined(ROWMILL_EMULATE_VNNI)
#define ROWMILL_REAL_VNNI
#endif

namespace rowmill {
namespace {

// The address is an integer because it may lie past the end of its array.
enum class Level { first, second };
template <Level level>
ROWMILL_INLINE void prefetch(uintptr_t address) {
#if defined(__GNUC__)
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, level == Level::first ? 3 : 2);
#elif defined(_M_X64)
  _mm_prefetch(reinterpret_cast<const char*>(address),
               level == Level::first ? _MM_HINT_T0 : _MM_HINT_T1);
#else
  __prefetch(reinterpret_cast<const void*>(address));
#endif
}

ROWMILL_INLINE uintptr_t address_of(const void* data) { return reinterpret_cast<uintptr_t>(data); }

template <class To, class From>
ROWMILL_INLINE To bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

constexpr int smaller(int a, int b) { return a < b ? a : b; }
constexpr int larger(int a, int b) { return a > b ? a : b; }

}  // namespace
}  // namespace rowmill
