// The `blocks` format, which blocks.h describes, times the inputs that kernels/units.h rounds.
//
// A span's products are summed exactly, and then scaled into a float sum. One row reads the codes
// straight from memory. For more, a group is unpacked to bytes, which stay in L1 while every tile
// passes over them. Both run `add_unit`, so they give the same bits.
#pragma once

#include <utility>

#include "blocks_pack.h"
#include "kernels/epilogue.h"
#include "kernels/units.h"

namespace rowmill {
namespace {

// How a span is summed, which several layouts have in common. Codes are bytes from 0, less
// `centre`.
//
// Narrow partials may wrap, since what they end at fits: 16 products of 127 and a code of up to 16,
// or 8 with one of up to 32. Codes of 8 bits are taken as two planes of 4.
template <int Span, bool Minimum, int Centre>
struct Summing {
  static constexpr int span = Span, spans = kUnit / Span, centre = Centre;
  static constexpr bool minimum = Minimum;
  static constexpr int planes = kNarrowPartials && Centre == 128 ? 2 : 1;
  static constexpr int units = kGroupUnits / planes;  // that are unpacked at a time
  static constexpr int row_bytes = Span == 16 ? 448 + 64 * Minimum : 384;

  static constexpr int centre_of(int plane) { return planes == 1 ? Centre : plane == 0 ? 8 : 0; }
};

constexpr int centre_of(const Layout& layout) {
  if (layout.table != CodeTable::none) return layout.table == CodeTable::non_linear ? 128 : 16;
  return layout.minimum && layout.bits <= 4 ? 0 : 1 << (layout.bits - 1);
}

// A group of one panel, as it is stored.
template <int Index>
struct Packed {
  static constexpr Layout kLayout = kLayouts[Index];
  using Sum = Summing<kLayout.span, kLayout.minimum, centre_of(kLayout)>;

  struct CodeValues {
    uint8_t planes[2][16] = {};
    constexpr CodeValues() {
      for (int code = 0; code < 16; ++code) {
        const int value = table_value(kLayout.table, code) + (kSignedCodes ? 0 : Sum::centre);
        planes[0][code] = static_cast<uint8_t>(Sum::planes == 2 ? value >> 4 : value);
        planes[1][code] = static_cast<uint8_t>(value & 15);
      }
    }
  };
  static constexpr CodeValues kValues{};

  const char* group;
  F factors[2];  // of the scales and the minimums, where those are bytes

  ROWMILL_INLINE explicit Packed(const char* start) : group(start) {
    constexpr bool kBytes = kLayout.scales == Scales::byte;
    factors[0] = kBytes ? load_halves(group) : splat(1);
    factors[1] = kBytes && kLayout.minimum ? load_halves(group + minimums_at(kLayout)) : splat(1);
  }

  ROWMILL_INLINE Codes codes(int unit, int, int quad, int plane) const {
    constexpr int kLow = low_bits(kLayout), kHigh = kLayout.bits - kLow;
    const char* const vectors = group + unit_at(kLayout, unit);
    Codes found = load_codes(vectors + quad * kLow / 8 * kCodeBytes);
    if constexpr (kLow < 8) found = bit_field(found, quad * kLow % 8, kLow, 0);
    if constexpr (kHigh > 0) {
      const Codes high = load_codes(vectors + (kLow + quad * kHigh / 8) * kCodeBytes);
      found = either(found, bit_field(high, quad * kHigh % 8, kHigh, kLow));
    }
    if constexpr (kLayout.table != CodeTable::none) return look_up(kValues.planes[plane], found);
    if constexpr (Sum::planes == 2) return bit_field(found, 4 - 4 * plane, 4, 0);
    return Sum::centre ? centred(found, Sum::centre) : found;
  }

  ROWMILL_INLINE F header(int which, int span) const {
    const char* const values = group + which * minimums_at(kLayout) + scales_at(kLayout, span);
    if constexpr (kLayout.scales == Scales::half) return load_halves(values);
    if constexpr (kLayout.scales == Scales::power) return load_powers(values);
    return mul(load_int8(values), factors[which]);
  }
  ROWMILL_INLINE F scale(int unit, int, int span, int plane) const {
    const F own = header(0, unit * Sum::spans + span);
    return plane + 1 < Sum::planes ? mul(own, splat(16)) : own;
  }
  ROWMILL_INLINE F minimum(int unit, int, int span) const {  // of the centred codes
    const F own = header(1, unit * Sum::spans + span);
    return Sum::centre ? mul_add(scale(unit, 0, span, 0), splat(Sum::centre), own) : own;
  }
};

template <class Sum>
struct UnpackedUnit {
  char codes[Sum::planes][kUnitQuads][kCodeBytes];
  float header[Sum::spans][Sum::planes + Sum::minimum][kLanes];
};
constexpr int kUnpackedBytes =
    kGroupUnits * sizeof(UnpackedUnit<Summing<16, true, 0>>);  // the most

// One unit of several panels, with the same methods as Packed.
template <class Sum>
struct Unpacked {
  const UnpackedUnit<Sum>* panels;

  ROWMILL_INLINE Codes codes(int, int panel, int quad, int plane) const {
    return load_codes(panels[panel].codes[plane][quad]);
  }
  ROWMILL_INLINE F scale(int, int panel, int span, int plane) const {
    return load(panels[panel].header[span][plane]);
  }
  ROWMILL_INLINE F minimum(int, int panel, int span) const {
    return load(panels[panel].header[span][Sum::planes]);
  }
};

template <class Sum, int Rows, int Panels, class Feed>
ROWMILL_INLINE void add_span(F (&sums)[Rows][Panels], const Feed& feed, const RoundedGroup* x,
                             int unit, int span, int plane) {
  constexpr int kQuads = Sum::span / 4;
  const int centre = kSignedCodes ? 0 : Sum::centre_of(plane), half = 2 * unit + span;
  Partial partials[Rows][Panels];
  ROWMILL_UNROLL for (int step = 0; step < kQuads; ++step) {
    const int quad = span * kQuads + step;
    Codes codes[Panels];
    ROWMILL_UNROLL for (int panel = 0; panel < Panels; ++panel) {
      codes[panel] = feed.codes(unit, panel, quad, plane);
    }
    ROWMILL_UNROLL for (int row = 0; row < Rows; ++row) {
      const Inputs inputs = splat_inputs(&x[row].quads[unit][quad]);
      const Word* const pair = Sum::spans == 1 ? &x[row].pairs[unit] : &x[row].half_pairs[half];
      ROWMILL_UNROLL for (int panel = 0; panel < Panels; ++panel) {
        Partial& own = partials[row][panel];
#if defined(ROWMILL_VNNI)
        own = dot_codes(step > 0 ? own : origin_of(x[row].origins[unit], pair, centre),
                        codes[panel], inputs);
#else
        own = step > 0 ? dot_codes(own, codes[panel], inputs)
              : centre ? dot_codes(offset_by(pair, centre), codes[panel], inputs)
                       : dot_codes(codes[panel], inputs);
#endif
      }
    }
  }
  ROWMILL_UNROLL for (int panel = 0; panel < Panels; ++panel) {
    const F scale = feed.scale(unit, panel, span, plane);
    ROWMILL_UNROLL for (int row = 0; row < Rows; ++row) {
#if defined(ROWMILL_VNNI)  // the same value, and the multipliers are left to the products
      const F part = sub(as_floats(partials[row][panel]), splat(x[row].origins[unit]));
#else
      const F part = mul(whole(partials[row][panel]), splat(x[row].scales[unit]));
#endif
      sums[row][panel] = mul_add(part, scale, sums[row][panel]);
    }
  }
  if constexpr (Sum::minimum) {
    ROWMILL_UNROLL for (int panel = 0; panel < Panels; ++panel) {
      const F minimum = feed.minimum(unit, panel, span);
      ROWMILL_UNROLL for (int row = 0; row < Rows; ++row) {
        const float total = Sum::spans == 1 ? x[row].totals[unit] : x[row].half_totals[half];
        sums[row][panel] = mul_add(minimum, splat(total), sums[row][panel]);
      }
    }
  }
}

template <class Sum, int Rows, int Panels, class Feed>
ROWMILL_INLINE void add_unit(F (&sums)[Rows][Panels], const Feed& feed, const RoundedGroup* x,
                             int unit) {
  ROWMILL_UNROLL for (int turn = 0; turn < Sum::spans * Sum::planes; ++turn) {
    add_span<Sum>(sums, feed, x, unit, turn / Sum::planes, turn % Sum::planes);
  }
}

constexpr int kStreamAhead = 4096;  // bytes

// One row times a whole panel. Its groups of inputs lie `x_stride` apart.
template <int Index>
void stream_panel(const char* group, int units, const RoundedGroup* x, int x_stride, float* out) {
  constexpr Layout kLayout = kLayouts[Index];
  constexpr int kPace = group_bytes(kLayout) / kGroupUnits;
  F sums[1][1] = {{splat(0)}};
  for (; units > 0; units -= kGroupUnits, group += group_bytes(kLayout), x += x_stride) {
    const Packed<Index> packed(group);
    for (int unit = 0; unit < smaller(units, kGroupUnits); ++unit) {
      ROWMILL_UNROLL for (int line = 0; line < kPace; line += 64) {
        prefetch<Level::second>(address_of(group) + kStreamAhead + unit * kPace + line);
      }
      add_unit<typename Packed<Index>::Sum>(sums, packed, x, unit);
    }
  }
  store(out, sums[0][0]);
}

// Some units of a group, times a tile of rows.
struct UnitPass {
  char* unpacked;  // UnpackedUnit[units][panels]
  int panels, first, last;
  const RoundedGroup* x;
  float* sums;   // [rows][kSumsWidth]
  size_t apart;  // one panel from the next
  uintptr_t ahead;
  int lines;  // to fetch from `ahead`, for each unit and panel
};
constexpr int kSumsWidth = 2 * kColumns;

template <int Index>
void unpack_units(const UnitPass& pass, const char* group) {
  using Sum = typename Packed<Index>::Sum;
  const int panels = pass.panels, first = pass.first, last = pass.last;
  for (int panel = 0; panel < panels; ++panel) {
    const Packed<Index> packed(group + panel * pass.apart);
    auto* out = reinterpret_cast<UnpackedUnit<Sum>*>(pass.unpacked) + panel;
    for (int unit = first; unit < last; ++unit, out += panels) {
      ROWMILL_UNROLL for (int at = 0; at < kUnitQuads * Sum::planes; ++at) {
        const int quad = at / Sum::planes, plane = at % Sum::planes;
        store_codes(out->codes[plane][quad], packed.codes(unit, 0, quad, plane));
      }
      ROWMILL_UNROLL for (int at = 0; at < Sum::spans * Sum::planes; ++at) {
        const int span = at / Sum::planes, plane = at % Sum::planes;
        store(out->header[span][plane], packed.scale(unit, 0, span, plane));
        if constexpr (Sum::minimum) store(out->header[span][1], packed.minimum(unit, 0, span));
      }
    }
  }
}

// Half as tall as the other tiles, since each sum has a register of integers and one of floats.
constexpr int kUnitRows = kTileRows / 2;

template <class Sum, int Rows, int Panels>
ROWMILL_APART void run_unit_tile(const UnitPass& pass) {
  float* const kept = pass.sums;
  F sums[Rows][Panels];
  ROWMILL_UNROLL for (int at = 0; at < Rows * Panels; ++at) {
    sums[at / Panels][at % Panels] = load(kept + at / Panels * kSumsWidth + at % Panels * kLanes);
  }
  Unpacked<Sum> feed{reinterpret_cast<const UnpackedUnit<Sum>*>(pass.unpacked)};
  const RoundedGroup* const x = pass.x;
  uintptr_t ahead = pass.ahead;
  for (int unit = pass.first; unit < pass.last; ++unit, feed.panels += Panels) {
    for (int line = 0; line < pass.lines; ++line, ahead += 64) {
      ROWMILL_UNROLL for (int panel = 0; panel < Panels; ++panel) {
        prefetch<Level::second>(ahead + panel * pass.apart);
      }
    }
    ROWMILL_UNROLL for (int row = Rows; row < 2 * Rows; ++row) {
      prefetch<Level::first>(address_of(x) + row * sizeof *x + unit * (Sum::row_bytes / 8));
    }
    add_unit<Sum>(sums, feed, x, unit);
  }
  ROWMILL_UNROLL for (int at = 0; at < Rows * Panels; ++at) {
    store(kept + at / Panels * kSumsWidth + at % Panels * kLanes, sums[at / Panels][at % Panels]);
  }
}

template <class Sum>
void run_unit_rows(const UnitPass& pass, int rows) {
  with_constant<kUnitRows>(rows, [&](auto count) {
    constexpr int kHeight = decltype(count)::value;
    pass.panels > 1 ? run_unit_tile<Sum, kHeight, kTilePanels>(pass)
                    : run_unit_tile<Sum, kHeight, 1>(pass);
  });
}

struct LayoutKernels {
  decltype(&stream_panel<0>) stream;
  decltype(&unpack_units<0>) unpack;
  void (*run)(const UnitPass&, int rows);
  int units, group_bytes;
};

template <int... Index>
struct KernelsByLayout {
  static constexpr LayoutKernels of[] = {
      {stream_panel<Index>, unpack_units<Index>, run_unit_rows<typename Packed<Index>::Sum>,
       Packed<Index>::Sum::units, group_bytes(kLayouts[Index])}...};
};
template <int... Index>
KernelsByLayout<Index...> by_layout(std::integer_sequence<int, Index...>);
using ByLayout =
    decltype(by_layout(std::make_integer_sequence<int, static_cast<int>(Quant::count)>{}));

// Meanwhile as much again is fetched from `pass.ahead`, by the first tiles.
void multiply_units(const LayoutKernels& own, const char* group, UnitPass pass, int rows) {
  own.unpack(pass, group);
  const int units = pass.last - pass.first;
  int left = divide_up(own.group_bytes * units / kGroupUnits, 64);
  const int pace = divide_up(left, units * divide_up(rows, kUnitRows));
  for (int row = 0; row < rows; row += kUnitRows) {
    pass.lines = left > 0 ? pace : 0;
    own.run(pass, smaller(kUnitRows, rows - row));
    left -= pace * units;
    pass.ahead += pace * units * 64;
    pass.x += kUnitRows;
    pass.sums += kUnitRows * kSumsWidth;
  }
}

void multiply_tiles(const Product& product, const RoundedGroup* x, int rows, const Panel* panels,
                    int count, float* sums) {
  alignas(64) char unpacked[kTilePanels * kUnpackedBytes];
  const int units = divide_up(product.matrix->inputs, kUnit);
  bool together = count == kTilePanels;
  for (int at = 1; at < count; ++at) together &= panels[at].quant == panels[0].quant;
  UnitPass pass{unpacked, together ? count : 1};
  pass.apart = panels[1].offset - panels[0].offset;
  memset(sums, 0, rows * kSumsWidth * sizeof(float));
  for (int done = 0; done < units; done += kGroupUnits, x += product.x.rows) {
    const int last = smaller(kGroupUnits, units - done);
    for (int at = 0; at < count; at += pass.panels) {
      const LayoutKernels& own = ByLayout::of[panels[at].quant];
      const char* const start = product.matrix->blocks + panels[at].offset;
      const char* const group = start + done / kGroupUnits * own.group_bytes;
      const uintptr_t next = done + last < units ? address_of(group) + own.group_bytes
                                                 : address_of(start) + count * pass.apart;
      pass.x = x;
      pass.sums = sums + at * kLanes;
      for (pass.first = 0; pass.first < last; pass.first = pass.last) {
        pass.last = smaller(pass.first + own.units, last);
        pass.ahead = next + own.group_bytes * pass.first / kGroupUnits;
        multiply_units(own, group, pass, rows);
      }
    }
  }
}

void multiply_panels(const Product& product, int first_row, int rows, int block, int blocks,
                     int out_block) {
  alignas(64) float sums[kChunkRows * kSumsWidth];
  const Matrix& matrix = *product.matrix;
  const Panel* const panels = matrix.panels + 2 * block;
  const RoundedGroup* const x = reinterpret_cast<const RoundedGroup*>(product.x.words) + first_row;
  if (rows > 1) multiply_tiles(product, x, rows, panels, 2 * blocks, sums);
  for (int at = 0; rows == 1 && at < 2 * blocks; ++at) {
    ByLayout::of[panels[at].quant].stream(matrix.blocks + panels[at].offset,
                                          divide_up(matrix.inputs, kUnit), x, product.x.rows,
                                          sums + at * kLanes);
  }
  for (int at = 0; at < blocks; ++at) {
    kFinishes[static_cast<int>(matrix.activation)](product, sums + at * kColumns, kSumsWidth,
                                                   first_row, rows, block + at, out_block + at);
  }
}

double spin_codes(int rounds, float* sink) {
  constexpr int kSums = kTileRows * kTilePanels;
  const Word* const words = reinterpret_cast<const Word*>(sink);
  const Codes codes = load_codes(sink);
  const Inputs inputs = splat_inputs(words);
  Partial sums[kSums];  // distinct, so that none is merged
  for (int at = 0; at < kSums; ++at) sums[at] = dot_codes(codes, splat_inputs(words + at));
  for (int round = 0; round < rounds; ++round) {
    ROWMILL_UNROLL for (int row = 0; row < kTileRows; ++row) {
      ROWMILL_UNROLL for (int at = row; at < kSums; at += kTileRows) {
        sums[at] = dot_codes(sums[at], codes, inputs);
      }
    }
  }
  F all = splat(0);
  for (const Partial& own : sums) all = add(all, whole(own));
  store(sink, all);
  return 2.0 * rounds * kSums * kCodeBytes;
}

constexpr Products kBlockProducts = {prepare_units, multiply_panels, unpack_output, spin_codes,
                                     nullptr};

}  // namespace
}  // namespace rowmill
