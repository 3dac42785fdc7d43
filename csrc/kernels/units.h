// The inputs of the `blocks` format's products: int8, with a scale for each unit of 32.
// That scale is a power of two, so that VNNI's sums can carry it in their exponent.
#pragma once

#include "kernels/rows.h"

namespace rowmill {
namespace {

// An Operand holds RoundedGroup[groups][rows]. Most layouts read only its first six cache lines.
struct RoundedGroup {
  Word quads[kGroupUnits][kUnitQuads];
  float scales[kGroupUnits];
  float totals[kGroupUnits];         // of the rounded inputs, for the minimums
  Word pairs[kGroupUnits];           // for `offset_by`
  float origins[kGroupUnits];        // 1.5 * 2^23 times the scale: its bits plus a sum are a float
  Word half_pairs[2 * kGroupUnits];  // these two are for spans of 16
  float half_totals[2 * kGroupUnits];
};
static_assert(sizeof(RoundedGroup) == kGroupWords * sizeof(Word));

ROWMILL_INLINE float scale_of(F a, F b) {
  const float least = max_of(max(magnitude(a), magnitude(b))) * (1 / 127.4f);
  return not_tiny(bits<float>((bits<uint32_t>(not_tiny(least)) + 0x7FFFFF) & 0x7F800000));
}

// `values` are the unit's inputs over its scale.
ROWMILL_INLINE void put_unit(const int16_t* __restrict values, RoundedGroup& out, int unit) {
  const float scale = out.scales[unit];
  auto* const bytes = reinterpret_cast<int8_t*>(out.quads[unit]);
  for (int at = 0; at < kUnit; ++at) bytes[at] = static_cast<int8_t>(values[at]);
  int firsts[2] = {}, seconds[2] = {};
  ROWMILL_UNROLL for (int half = 0; half < 2; ++half) {
    const int16_t* const own = values + half * kLanes;
    if constexpr (kNarrowPartials) {
      ROWMILL_UNROLL for (int at = 0; at < kLanes; at += 4) {
        firsts[half] += own[at] + own[at + 1];
        seconds[half] += own[at + 2] + own[at + 3];
      }
    } else {
      int16_t sum = 0;
      for (int at = 0; at < kLanes; ++at) sum = static_cast<int16_t>(sum + own[at]);
      firsts[half] = sum;
    }
  }
  const auto put = [&](int first, int second, Word& pair, float& total) {
    pair = bits<Word>(static_cast<uint16_t>(-first) | static_cast<uint32_t>(-second) << 16);
    total = scale * static_cast<float>(first + second);
  };
  out.origins[unit] = 12582912 * scale;
  put(firsts[0] + firsts[1], seconds[0] + seconds[1], out.pairs[unit], out.totals[unit]);
  ROWMILL_UNROLL for (int half = 0; half < 2; ++half) {
    const int span = 2 * unit + half;
    put(firsts[half], seconds[half], out.half_pairs[span], out.half_totals[span]);
  }
}

void prepare_units(const Matrix& matrix, const Norm& norm, const float* x, size_t stride,
                   const Operand& operand, int row, float* scratch) {
  const int units = divide_up(matrix.inputs, kUnit);
  const uintptr_t next = address_of(x) + stride * sizeof(float);
  if (norm.gain || matrix.inputs % kUnit) {
    normalise(x, matrix.inputs, norm, scratch);
    x = scratch;
  }
  RoundedGroup* group = reinterpret_cast<RoundedGroup*>(operand.words) + row;
  F broken = splat(0);  // NaN, if any value is not finite
  // Each unit's work is one long chain, so a group goes through it in stages.
  for (int first = 0; first < units; first += kGroupUnits, group += operand.rows) {
    const int count = smaller(kGroupUnits, units - first);
    alignas(64) float balanced[kGroupUnits][kUnit];
    alignas(64) int16_t values[kGroupUnits][kUnit];
    for (int unit = 0; unit < count; ++unit) {
      F halves[2];
      ROWMILL_UNROLL for (int half = 0; half < 2; ++half) {
        const int at = (first + unit) * kUnit + half * kLanes;
        prefetch<Level::second>(next + at * sizeof(float));
        halves[half] = mul(load(x + at), load(matrix.balance + at));
        broken = mul_add(halves[half], splat(0), broken);
        store(balanced[unit] + half * kLanes, halves[half]);
      }
      prefetch<Level::second>(address_of(group + 1) + unit * 64);
      group->scales[unit] = scale_of(halves[0], halves[1]);
    }
    for (int unit = 0; unit < count; ++unit) {
      const F by = splat(1 / group->scales[unit]);
      store_rounded(reinterpret_cast<Word*>(values[unit]), mul(load(balanced[unit]), by),
                    mul(load(balanced[unit] + kLanes), by));
    }
    for (int unit = 0; unit < count; ++unit) put_unit(values[unit], *group, unit);
  }
  operand.scales[row] = 1 + sum_of(broken);
}

}  // namespace
}  // namespace rowmill
