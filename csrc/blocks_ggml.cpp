// Reads ggml's blocks, as GGUF files hold them. Each reader's comment lists a block's fields.
#include <algorithm>

#include "blocks_pack.h"
#include "half.h"

namespace rowmill {
namespace {

using Bytes = const uint8_t*;

// Spreads `count` bytes over the codes: first each one's lowest `Width` bits, then the next ones.
template <int Width>
void spread(Bytes bytes, int count, int to, uint8_t* __restrict codes) {
  for (int from = 0; from < 8; from += Width, codes += count) {
    for (int at = 0; at < count; ++at) {
      codes[at] |= static_cast<uint8_t>((bytes[at] >> from & ((1 << Width) - 1)) << to);
    }
  }
}

// A scale, perhaps a minimum, perhaps 32 fifth bits, and 16 bytes of nibbles.
template <bool kMinimum, bool kFifthBits>
void read_plain(Bytes block, int unit, Column& column) {
  uint8_t* const codes = column.codes + unit * kUnit;
  column.values[0][unit] = half_at(block);
  if (kMinimum) column.values[1][unit] = half_at(block + 2);
  block += 2 + 2 * kMinimum;
  for (int at = 0; kFifthBits && at < kUnit; ++at) codes[at] = (block[at / 8] >> at % 8 & 1) << 4;
  spread<4>(block + 4 * kFifthBits, 16, 0, codes);
}

// A scale, and 32 int8.
void read_q8_0(Bytes block, int unit, Column& column) {
  column.values[0][unit] = half_at(block);
  for (int at = 0; at < kUnit; ++at) column.codes[unit * kUnit + at] = block[2 + at] ^ 128;
}

// An exponent, and 16 bytes of nibbles. The table's values are doubled, so the scale is halved.
void read_mxfp4(Bytes block, int unit, Column& column) {
  column.values[0][unit] = static_cast<uint16_t>(std::max(block[0] - 1, 0));
  spread<4>(block + 1, 16, 0, column.codes + unit * kUnit);
}

// 16 bytes of a scale and a minimum each, 64 of codes, and two factors. Minimums are subtracted.
void read_q2_k(Bytes block, int, Column& column) {
  for (int span = 0; span < 16; ++span) {
    column.values[0][span] = block[span] & 15;
    column.values[1][span] = block[span] >> 4;
  }
  for (int half = 0; half < 2; ++half) {
    spread<2>(block + 16 + 32 * half, 32, 0, column.codes + 128 * half);
  }
  column.factors[0] = half_at(block + 80);
  column.factors[1] = half_at(block + 82) ^ kHalfSign;
}

// 32 bytes of third bits, 64 of low bits, the scales' low and high bits in 8 and 4, and a factor.
void read_q3_k(Bytes block, int, Column& column) {
  spread<1>(block, 32, 2, column.codes);
  for (int half = 0; half < 2; ++half) {
    spread<2>(block + 32 + 32 * half, 32, 0, column.codes + 128 * half);
  }
  uint8_t scales[16] = {};
  spread<4>(block + 96, 8, 0, scales);
  spread<2>(block + 104, 4, 4, scales);
  for (int span = 0; span < 16; ++span) column.values[0][span] = uint8_t(scales[span] - 32);
  column.factors[0] = half_at(block + 108);
}

// Two factors, 12 bytes of six-bit scales and minimums, perhaps 32 of fifth bits, and 128 of
// nibbles.
template <bool kFifthBits>
void read_k(Bytes block, int, Column& column) {
  column.factors[0] = half_at(block);
  column.factors[1] = half_at(block + 2) ^ kHalfSign;
  for (int which = 0; which < 2; ++which) {
    for (int span = 0; span < 4; ++span) {  // a byte's top bits belong to the span four later
      const int early = block[4 + 4 * which + span], late = block[12 + span] >> 4 * which & 15;
      column.values[which][span] = static_cast<uint16_t>(early & 63);
      column.values[which][span + 4] = static_cast<uint16_t>(late | early >> 6 << 4);
    }
  }
  if (kFifthBits) spread<1>(block + 16, 32, 4, column.codes);
  for (int part = 0; part < 4; ++part) {
    spread<4>(block + 16 + 32 * (kFifthBits + part), 32, 0, column.codes + 64 * part);
  }
}

// 128 bytes of nibbles, 64 of high bits, 16 int8 scales, and a factor.
void read_q6_k(Bytes block, int, Column& column) {
  for (int half = 0; half < 2; ++half) {
    spread<4>(block + 64 * half, 64, 0, column.codes + 128 * half);
    spread<2>(block + 128 + 32 * half, 32, 4, column.codes + 128 * half);
  }
  std::copy_n(block + 192, 16, column.values[0]);
  column.factors[0] = half_at(block + 208);
}

// A factor, the scales' high and low bits in 2 and 4 bytes, and 16 of nibbles for each unit.
void read_iq4_xs(Bytes block, int, Column& column) {
  column.factors[0] = half_at(block);
  for (int unit = 0; unit < kGroupUnits; ++unit) {
    const int high = block[2 + unit / 4] >> unit % 4 * 2 & 3;
    const int low = block[4 + unit / 2] >> unit % 2 * 4 & 15;
    column.values[0][unit] = uint8_t((high << 4 | low) - 32);
    spread<4>(block + 8 + 16 * unit, 16, 0, column.codes + unit * kUnit);
  }
}

struct GgmlType {
  int units, bytes;  // of a block
  void (*read)(Bytes block, int unit, Column&);
};

// In the order of Quant.
constexpr GgmlType kTypes[] = {
    {8, 84, read_q2_k},
    {8, 110, read_q3_k},
    {1, 18, read_plain<false, false>},
    {1, 20, read_plain<true, false>},
    {8, 144, read_k<false>},
    {1, 22, read_plain<false, true>},
    {1, 24, read_plain<true, true>},
    {8, 176, read_k<true>},
    {8, 210, read_q6_k},
    {1, 34, read_q8_0},
    {1, 18, read_plain<false, false>},
    {8, 136, read_iq4_xs},
    {1, 17, read_mxfp4},
};

}  // namespace

size_t ggml_row_bytes(Quant quant, int inputs) {
  const GgmlType& type = kTypes[static_cast<int>(quant)];
  const int size = type.units * kUnit;
  return inputs % size ? 0 : static_cast<size_t>(inputs / size) * type.bytes;
}

const uint8_t* read_ggml(Quant quant, const uint8_t* blocks, int units, Column& column) {
  const GgmlType& type = kTypes[static_cast<int>(quant)];
  std::fill_n(column.codes, kBlockGroup, 0);
  for (int unit = 0; unit < units; unit += type.units, blocks += type.bytes) {
    type.read(blocks, unit, column);
  }
  return blocks;
}

}  // namespace rowmill
