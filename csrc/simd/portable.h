// Plain loops, for any processor. The compiler vectorises what it can.
#pragma once

#include "simd/common.h"

namespace rowmill {
namespace {

constexpr int kTileRows = 2, kTilePanels = 1;

struct F {
  float lane[kLanes];
};
struct I {
  uint32_t lane[kLanes];  // unsigned, so that a sum over damaged data wraps as it does elsewhere
};
struct Pair {
  int16_t first, second;
};
struct W {
  Pair lane[kLanes];
};

#define ROWMILL_LANES(Type, expression)                         \
  Type result;                                                  \
  for (int i = 0; i < kLanes; ++i) result.lane[i] = expression; \
  return result

inline F splat(float x) { ROWMILL_LANES(F, x); }
inline F load(const float* p) { ROWMILL_LANES(F, p[i]); }
inline void store(float* p, const F& x) { memcpy(p, &x, sizeof x); }
inline F add(const F& x, const F& y) { ROWMILL_LANES(F, x.lane[i] + y.lane[i]); }
inline F sub(const F& x, const F& y) { ROWMILL_LANES(F, x.lane[i] - y.lane[i]); }
inline F mul(const F& x, const F& y) { ROWMILL_LANES(F, x.lane[i] * y.lane[i]); }
inline F div(const F& x, const F& y) { ROWMILL_LANES(F, x.lane[i] / y.lane[i]); }
inline F mul_add(const F& x, const F& y, const F& z) { return add(mul(x, y), z); }
inline F magnitude(const F& x) { ROWMILL_LANES(F, fabsf(x.lane[i])); }
inline F max(const F& x, const F& y) {
  ROWMILL_LANES(F, x.lane[i] > y.lane[i] ? x.lane[i] : y.lane[i]);
}
inline float sum_of(const F& x) {
  float sum = 0;
  for (const float lane : x.lane) sum += lane;
  return sum;
}
inline float max_of(const F& x) {
  float top = x.lane[0];
  for (const float lane : x.lane) top = lane > top ? lane : top;
  return top;
}

inline F first_lanes(int count, const F& x, const F& others) {
  ROWMILL_LANES(F, i < count ? x.lane[i] : others.lane[i]);
}
inline F if_at_least(const F& key, const F& least, const F& x) {
  ROWMILL_LANES(F, key.lane[i] >= least.lane[i] ? x.lane[i] : 0.0f);
}
inline int store_between(float* p, const F& x, const F& low, const F& high) {
  int kept = 0;
  for (const float lane : x.lane) {
    p[kept] = lane;
    kept += (lane >= low.lane[0]) & (lane < high.lane[0]);
  }
  return kept;
}

// NaN becomes `low`, since converting it to an integer is undefined.
inline float clamped(float x, float low, float high) {
  return x > low ? (x < high ? x : high) : low;
}
inline int whole_part(float x) {
  const int towards_zero = static_cast<int>(clamped(x, -127, 127));
  return towards_zero - (static_cast<float>(towards_zero) > x);
}
inline F in_exponent_range(const F& x) {
  ROWMILL_LANES(F, x.lane[i] < -127 ? -127 : x.lane[i] > 127 ? 127 : x.lane[i]);
}
inline F fraction(const F& x) {
  ROWMILL_LANES(F, x.lane[i] - static_cast<float>(whole_part(x.lane[i])));
}
inline F times_whole_power(const F& y, const F& x) {
  ROWMILL_LANES(F, y.lane[i] * bits<float>((whole_part(x.lane[i]) + 127) << 23));
}

inline I no_sums() { return {}; }
inline F to_float(const I& x) {
  ROWMILL_LANES(F, static_cast<float>(static_cast<int32_t>(x.lane[i])));
}
inline W load_pairs(const Word* p) { ROWMILL_LANES(W, bits<Pair>(p[i])); }
inline void store_pairs(Word* p, const W& x) { memcpy(p, &x, sizeof x); }
inline W widen_pairs(const char* p) {
  ROWMILL_LANES(W, (Pair{static_cast<int8_t>(p[2 * i]), static_cast<int8_t>(p[2 * i + 1])}));
}
inline Pair splat_pair(const Word* p) { return bits<Pair>(*p); }
inline I dot(const I& sums, const W& w, Pair x) {
  ROWMILL_LANES(I, sums.lane[i] + static_cast<uint32_t>(w.lane[i].first * x.first) +
                       static_cast<uint32_t>(w.lane[i].second * x.second));
}
inline int16_t rounded(float x) {
  constexpr float kDropsFractions = 12582912.0f;  // 1.5 * 2^23
  return static_cast<int16_t>(clamped(x, -32767, 32767) + kDropsFractions - kDropsFractions);
}
inline void store_rounded(Word* p, const F& a, const F& b) {
  int16_t values[2 * kLanes];
  for (int i = 0; i < kLanes; ++i) {
    values[i] = rounded(a.lane[i]);
    values[kLanes + i] = rounded(b.lane[i]);
  }
  memcpy(p, values, sizeof values);
}

}  // namespace
}  // namespace rowmill

#include "simd/codes/portable.h"
