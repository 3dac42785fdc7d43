// The `blocks` format: codes of 2 to 8 bits, with a scale for every 16 or 32 inputs.
//
// A matrix is a series of panels of 16 outputs, two to a block. Each has its own layout, since the
// parts of a matrix may differ. A panel holds, for each group of 256 inputs, a header with the
// scales and then any minimums, and for each unit of 32 inputs, `bits` vectors of 64 bytes.
// Byte 4c + i of a vector is for output c, and for input i of each of the quads that share it.
#pragma once

#include "vectors.h"

namespace rowmill {

constexpr int kUnit = 32, kGroupUnits = 8, kBlockGroup = kUnit * kGroupUnits;
constexpr int kUnitQuads = kUnit / 4, kCodeBytes = 4 * kLanes;

enum class Scales {
  half,   // float16
  byte,   // int8, after one float16 for the group that multiplies them all
  power,  // a float32's exponent field
};

constexpr int8_t kNonLinear[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                   1,    13,   25,  38,  53,  69,  89,  113};
constexpr int8_t kDoubledFp4[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
enum class CodeTable { none, non_linear, doubled_fp4 };

// A weight is scale * code + minimum, or scale * table[code], or else scale * (code - 2^bits / 2).
struct Layout {
  int bits;
  int span;  // inputs that share a scale
  Scales scales;
  bool minimum;
  CodeTable table;
};

// Each is named for the ggml type that it holds without loss. backends/cpu/panels.py has this
// order.
enum class Quant {
  q2_k,
  q3_k,
  q4_0,
  q4_1,
  q4_k,
  q5_0,
  q5_1,
  q5_k,
  q6_k,
  q8_0,
  iq4_nl,
  iq4_xs,
  mxfp4,
  count
};
constexpr Layout kLayouts[] = {
    {2, 16, Scales::byte, true, CodeTable::none},
    {3, 16, Scales::byte, false, CodeTable::none},
    {4, 32, Scales::half, false, CodeTable::none},
    {4, 32, Scales::half, true, CodeTable::none},
    {4, 32, Scales::byte, true, CodeTable::none},
    {5, 32, Scales::half, false, CodeTable::none},
    {5, 32, Scales::half, true, CodeTable::none},
    {5, 32, Scales::byte, true, CodeTable::none},
    {6, 16, Scales::byte, false, CodeTable::none},
    {8, 32, Scales::half, false, CodeTable::none},
    {4, 32, Scales::half, false, CodeTable::non_linear},
    {4, 32, Scales::byte, false, CodeTable::non_linear},
    {4, 32, Scales::power, false, CodeTable::doubled_fp4},
};

struct Panel {
  int64_t offset;  // from the start of the matrix
  int64_t quant;
};

// A code's low bits fill the first vectors of a unit, and its others the rest.
static constexpr int low_bits(const Layout& layout) {
  return layout.bits == 8 ? 8 : layout.bits >= 4 ? 4 : 2;
}

// Where the scales or minimums of a span lie, from the start of their half of the header.
static constexpr int scales_at(const Layout& layout, int span) {
  return layout.scales == Scales::half ? span * 2 * kLanes
                                       : (span + 2 * (layout.scales == Scales::byte)) * kLanes;
}
static constexpr int minimums_at(const Layout& layout) {
  return scales_at(layout, kBlockGroup / layout.span);
}
static constexpr int unit_at(const Layout& layout, int unit) {
  return round_up((1 + layout.minimum) * minimums_at(layout), kCodeBytes) +
         unit * layout.bits * kCodeBytes;
}
static constexpr int group_bytes(const Layout& layout) { return unit_at(layout, kGroupUnits); }

static constexpr int table_value(CodeTable table, int code) {
  return table == CodeTable::non_linear ? kNonLinear[code] : kDoubledFp4[code];
}

// Finds the scale and minimum that suit one span of each of 16 outputs: weights[span][16].
using Fit = void (*)(const Layout&, const float* weights, float* scales, float* minimums);

}  // namespace rowmill
