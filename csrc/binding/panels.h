// The functions that backends/cpu/panels.py packs with.
#pragma once

#include "binding/values.h"
#include "blocks_pack.h"
#include "dispatch.h"

namespace rowmill {

using PanelBytes = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// Calls fill(first row, rows, panel) for every 16 rows, whose panels are at `offsets` in `out`.
template <class Fill>
void fill_panels(Quant quant, size_t rows, int inputs, const PanelBytes& out,
                 const std::vector<size_t>& offsets, const Fill& fill) {
  const auto outside = [&](size_t at) { return at + panel_bytes(quant, inputs) > out.size(); };
  if (offsets.size() * kLanes < rows || std::any_of(offsets.begin(), offsets.end(), outside)) {
    throw std::invalid_argument("the panels do not fit");
  }
  const nb::gil_scoped_release unlocked;
  for (size_t row = 0; row < rows; row += kLanes) {
    fill(row, static_cast<int>(std::min<size_t>(kLanes, rows - row)),
         reinterpret_cast<char*>(out.data()) + offsets[row / kLanes]);
  }
}

inline Quant to_quant(int index) {
  if (index < 0 || index >= static_cast<int>(Quant::count))
    throw std::out_of_range("no such layout");
  return static_cast<Quant>(index);
}

inline void bind_panels(nb::module_& module) {
  module.def("transcode", [](int index, Array<uint8_t> rows, int inputs, nb::handle out,
                             const std::vector<size_t>& offsets) {
    const Quant quant = to_quant(index);
    const size_t row_bytes = ggml_row_bytes(quant, inputs);
    if (rows.ndim() != 2 || row_bytes == 0 || rows.shape(1) != row_bytes) {
      throw std::invalid_argument("these are not rows of that type");
    }
    bool finite = true;
    fill_panels(quant, rows.shape(0), inputs, nb::cast<PanelBytes>(out, false), offsets,
                [&](size_t row, int count, char* panel) {
                  finite &= transcode(quant, rows.data() + row * row_bytes, count, inputs, panel);
                });
    return finite;
  });
  module.def("quantise",
             [](const std::string& isa, int index, Array<float> rows, Array<float> centre,
                Array<float> balance, nb::handle out, const std::vector<size_t>& offsets) {
               const Quant quant = to_quant(index);
               if (rows.ndim() != 2 || std::min(centre.size(), balance.size()) < rows.shape(1) ||
                   kLayouts[index].table != CodeTable::none) {
                 throw std::invalid_argument("these rows cannot be quantised so");
               }
               const int inputs = static_cast<int>(rows.shape(1));
               const Fit fit = kernels_named(isa).fit;
               fill_panels(quant, rows.shape(0), inputs, nb::cast<PanelBytes>(out, false), offsets,
                           [&](size_t row, int count, char* panel) {
                             quantise(quant, fit, rows.data() + row * inputs, count, inputs,
                                      centre.data(), balance.data(), panel);
                           });
             });
}

}  // namespace rowmill
