#include "blocks_pack.h"

#include <algorithm>

#include "half.h"

namespace rowmill {
namespace {

const Layout& layout_of(Quant quant) { return kLayouts[static_cast<int>(quant)]; }

// Fills `Width` vectors' words for one lane with that many bits of each of a unit's codes.
template <int Width>
void place_bits(const uint8_t* codes, int from, char* words) {
  constexpr uint32_t kMask = 0x01010101u * ((1u << Width) - 1);
  uint32_t quads[kUnitQuads], packed[Width] = {};
  memcpy(quads, codes, sizeof quads);
  for (int quad = 0; quad < kUnitQuads; ++quad) {
    packed[quad * Width / 8] |= (quads[quad] >> from & kMask) << (quad * Width % 8);
  }
  for (int at = 0; at < Width; ++at) memcpy(words + at * kCodeBytes, &packed[at], 4);
}

void place(const Layout& layout, const Column& column, int units, int lane, char* group) {
  const int low = low_bits(layout), high = layout.bits - low;
  const int width = layout.scales == Scales::half ? 2 : 1;
  for (int which = 0; which <= layout.minimum; ++which) {
    char* const header = group + which * minimums_at(layout);
    if (layout.scales == Scales::byte) memcpy(header + 2 * lane, &column.factors[which], 2);
    for (int span = 0; span < units * kUnit / layout.span; ++span) {
      char* const own = header + scales_at(layout, span) + width * lane;
      own[0] = static_cast<char>(column.values[which][span]);
      if (width == 2) own[1] = static_cast<char>(column.values[which][span] >> 8);
    }
  }
  for (int unit = 0; unit < units; ++unit) {
    const uint8_t* const codes = column.codes + unit * kUnit;
    char* const words = group + unit_at(layout, unit) + 4 * lane;
    (low == 8 ? place_bits<8> : low == 4 ? place_bits<4> : place_bits<2>)(codes, 0, words);
    if (high) (high == 2 ? place_bits<2> : place_bits<1>)(codes, low, words + low * kCodeBytes);
  }
}

bool is_finite(const Layout& layout, const Column& column, int units) {
  const auto finite = [](uint16_t half) { return (half & kHalfInfinity) != kHalfInfinity; };
  const uint16_t* const scales = column.values[0];
  if (layout.scales == Scales::power) return *std::max_element(scales, scales + units) < 254;
  if (layout.scales == Scales::byte) return finite(column.factors[0]) && finite(column.factors[1]);
  return std::all_of(scales, scales + units, finite) &&
         std::all_of(column.values[1], column.values[1] + units, finite);
}

// Stores a column's scales or its minimums, and leaves in `values` what they have become.
void round_values(const Layout& layout, float* values, int spans, int which, Column& column) {
  float largest = 0;
  for (int span = 0; span < spans; ++span) {
    largest = std::max(largest, fabsf(values[span])) + values[span] * 0;  // keeps NaN
  }
  column.factors[which] = to_half(largest / 127);
  const float factor = from_half(column.factors[which]);
  for (int span = 0; span < spans; ++span) {
    uint16_t& stored = column.values[which][span];
    if (layout.scales == Scales::half) {
      values[span] = from_half(stored = to_half(values[span]));
    } else {
      const float steps = factor > 0 && isfinite(factor) ? values[span] / factor : 0;
      const int whole = static_cast<int>(steps + copysignf(0.5f, steps));
      stored = static_cast<uint8_t>(whole);
      values[span] = factor * static_cast<float>(whole);
    }
  }
}

void round_codes(const Layout& layout, const float* weights, float scale, float minimum,
                 uint8_t* codes) {
  const float by = scale != 0 ? 1 / scale : 0, top = static_cast<float>((1 << layout.bits) - 1);
  const float start = 0.5f + (layout.minimum ? 0 : (top + 1) / 2);
  for (int at = 0, count = layout.span; at < count; ++at) {
    const float place = (weights[at] - minimum) * by + start;
    const float above = place > 0 ? place : 0;  // and not NaN
    codes[at] = static_cast<uint8_t>(static_cast<int>(above < top ? above : top));
  }
}

float header_value(const Layout& layout, const char* header, int span, int lane) {
  const char* const values = header + scales_at(layout, span);
  if (layout.scales == Scales::half) return from_half(half_at(values + 2 * lane));
  if (layout.scales == Scales::byte) {
    return from_half(half_at(header + 2 * lane)) * static_cast<int8_t>(values[lane]);
  }
  const int field = static_cast<uint8_t>(values[lane]);
  return field ? ldexpf(1, field - 127) : 0;
}

}  // namespace

size_t panel_bytes(Quant quant, int inputs) {
  const Layout& layout = layout_of(quant);
  return static_cast<size_t>(divide_up(inputs, kBlockGroup)) * unit_at(layout, 0) +
         static_cast<size_t>(divide_up(inputs, kUnit)) * layout.bits * kCodeBytes;
}

bool transcode(Quant quant, const uint8_t* rows, int count, int inputs, char* panel) {
  const Layout& layout = layout_of(quant);
  bool finite = true;
  Column column = {};
  for (int lane = 0; lane < count; ++lane) {
    char* group = panel;
    for (int left = inputs / kUnit; left > 0; left -= kGroupUnits, group += group_bytes(layout)) {
      const int units = std::min(left, kGroupUnits);
      rows = read_ggml(quant, rows, units, column);
      finite &= is_finite(layout, column, units);
      place(layout, column, units, lane, group);
    }
  }
  return finite;
}

void quantise(Quant quant, Fit fit, const float* rows, int count, int inputs, const float* centre,
              const float* balance, char* panel) {
  const Layout& layout = layout_of(quant);
  alignas(64) float weights[kLanes][kBlockGroup] = {}, across[kUnit][kLanes], found[2][kLanes];
  float values[2][kLanes][2 * kGroupUnits];
  for (int first = 0; first < inputs; first += kBlockGroup, panel += group_bytes(layout)) {
    const int size = std::min(kBlockGroup, inputs - first), units = divide_up(size, kUnit);
    const int spans = units * kUnit / layout.span;
    for (int lane = 0; lane < count; ++lane) {
      const float* const row = rows + static_cast<size_t>(lane) * inputs + first;
      for (int at = 0; at < size; ++at) {
        weights[lane][at] = (row[at] - centre[first + at]) / balance[first + at];
      }
      std::fill(weights[lane] + size, weights[lane] + kBlockGroup, 0.0f);
    }
    for (int span = 0; span < spans; ++span) {
      for (int at = 0; at < layout.span; ++at) {
        for (int lane = 0; lane < kLanes; ++lane) {
          across[at][lane] = weights[lane][span * layout.span + at];
        }
      }
      fit(layout, across[0], found[0], found[1]);
      for (int lane = 0; lane < kLanes; ++lane) {
        values[0][lane][span] = found[0][lane];
        values[1][lane][span] = found[1][lane];
      }
    }
    for (int lane = 0; lane < count; ++lane) {
      Column column;
      round_values(layout, values[0][lane], spans, 0, column);
      if (layout.minimum) round_values(layout, values[1][lane], spans, 1, column);
      for (int span = 0, at = 0; span < spans; ++span, at += layout.span) {
        round_codes(layout, weights[lane] + at, values[0][lane][span], values[1][lane][span],
                    column.codes + at);
      }
      place(layout, column, units, lane, panel);
    }
  }
}

void unpack_output(const Matrix& matrix, int output, float* out) {
  const Panel& panel = matrix.panels[output / kLanes];
  const Layout& layout = kLayouts[panel.quant];
  const int lane = output % kLanes, low = low_bits(layout), high = layout.bits - low;
  const int centre = layout.minimum ? 0 : 1 << (layout.bits - 1);
  for (int first = 0; first < matrix.inputs; first += layout.span) {
    const char* const group =
        matrix.blocks + panel.offset + first / kBlockGroup * group_bytes(layout);
    const int span = first % kBlockGroup / layout.span;
    const float scale = header_value(layout, group, span, lane);
    const float minimum =
        layout.minimum ? header_value(layout, group + minimums_at(layout), span, lane) : 0;
    const char* const words = group + unit_at(layout, first % kBlockGroup / kUnit) + 4 * lane;
    for (int at = first; at < std::min(first + layout.span, matrix.inputs); ++at) {
      const auto field = [&](int vector, int width) {
        const int bit = at % kUnit / 4 * width;
        const auto byte = static_cast<uint8_t>(words[(vector + bit / 8) * kCodeBytes + at % 4]);
        return byte >> bit % 8 & ((1 << width) - 1);
      };
      const int code = field(0, low) | (high ? field(low, high) << low : 0);
      const int value =
          layout.table == CodeTable::none ? code - centre : table_value(layout.table, code);
      out[at] = (scale * static_cast<float>(value) + minimum) * matrix.balance[at];
    }
  }
}

}  // namespace rowmill
