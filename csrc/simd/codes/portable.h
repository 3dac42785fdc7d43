// What kernels/blocks.h needs of an instruction set, in plain loops.
#pragma once

#include "half.h"

namespace rowmill {
namespace {

struct Codes {  // a quad of bytes for each lane
  uint8_t byte[4 * kLanes];
};
struct Inputs {  // one quad, ready to multiply Codes
  int8_t byte[4];
};
using Partial = I;  // the sums of one span

// Signed codes have their centre taken out. Otherwise a sum starts from `offset_by`.
constexpr bool kSignedCodes = true;
// Narrow partials are two int16 in each lane, for the quads' first and second pairs.
constexpr bool kNarrowPartials = false;

#define ROWMILL_CODES(expression)                                                         \
  Codes result;                                                                           \
  for (int i = 0; i < 4 * kLanes; ++i) result.byte[i] = static_cast<uint8_t>(expression); \
  return result

inline Codes load_codes(const void* p) { ROWMILL_CODES(static_cast<const uint8_t*>(p)[i]); }
inline void store_codes(void* p, const Codes& x) { memcpy(p, &x, sizeof x); }
// `count` bits of each byte, moved from one place to another.
inline Codes bit_field(const Codes& x, int from, int count, int to) {
  ROWMILL_CODES((x.byte[i] >> from & ((1 << count) - 1)) << to);
}
inline Codes either(const Codes& x, const Codes& y) { ROWMILL_CODES(x.byte[i] | y.byte[i]); }
inline Codes look_up(const uint8_t* table, const Codes& x) { ROWMILL_CODES(table[x.byte[i]]); }
inline Codes centred(const Codes& x, int centre) { ROWMILL_CODES(x.byte[i] - centre); }
inline Inputs splat_inputs(const Word* p) { return bits<Inputs>(*p); }

// `centre` times a pair of int16, which holds minus the sums of the span's inputs.
inline Partial offset_by(const Word*, int) { return no_sums(); }
ROWMILL_APART Partial dot_codes(const Partial& sums, const Codes& w, Inputs x) {
  const auto term = [&](int lane, int at) {
    return static_cast<int16_t>(static_cast<int8_t>(w.byte[4 * lane + at]) * x.byte[at]);
  };
  ROWMILL_LANES(
      I, sums.lane[i] + static_cast<uint32_t>(term(i, 0) + term(i, 1) + term(i, 2) + term(i, 3)));
}
inline Partial dot_codes(const Codes& w, Inputs x) { return dot_codes(no_sums(), w, x); }
inline F whole(const Partial& sums) { return to_float(sums); }

inline F load_halves(const char* p) { ROWMILL_LANES(F, from_half(half_at(p + 2 * i))); }
inline F load_int8(const char* p) { ROWMILL_LANES(F, static_cast<int8_t>(p[i])); }
inline F load_powers(const char* p) {
  ROWMILL_LANES(F, bits<float>(uint32_t{static_cast<uint8_t>(p[i])} << 23));
}
inline F least(const F& x, const F& y) {
  ROWMILL_LANES(F, x.lane[i] < y.lane[i] ? x.lane[i] : y.lane[i]);
}

}  // namespace
}  // namespace rowmill
