// The Python binding. backends/cpu is its only caller, and keeps the weights alive.
#include "binding/panels.h"
#include "binding/rates.h"
#include "binding/steps.h"
#include "binding/weights.h"
#include "dispatch.h"

namespace rowmill {
namespace {

void bind_model(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Model>(module, "Model")
      .def("__init__",
           [](Model* self, const std::string& isa, int threads, nb::handle shape,
              const std::vector<std::string>& caches, int adapters) {
             new (self)
                 Model(kernels_named(isa), std::max(threads, 1), to_shape(shape, caches, adapters));
           })
      .def("add_tensor", &Model::add_tensor)
      .def("add_outputs", &Model::add_outputs)
      .def("add_tap", &Model::add_tap)
      .def("add_gate", &Model::add_gate)
      .def(
          "add_embed",
          [](Model& model, nb::handle tokens, nb::handle positions, int out) {
            const size_t rows = positions.is_none() ? 0 : array<float>(positions).shape(0);
            model.add_embed({to_matrix(tokens), floats_or_null(positions), static_cast<int>(rows)},
                            out);
          },
          "tokens"_a, "positions"_a.none(), "out"_a)
      .def(
          "add_linear",
          [](Model& model, nb::handle matrix, nb::handle norm, nb::handle adapters, int x, int out,
             bool accumulate) {
            model.add_linear(to_linear(matrix, norm, adapters), x, out, accumulate);
          },
          "matrix"_a, "norm"_a.none(), "adapters"_a, "x"_a, "out"_a, "accumulate"_a)
      .def("add_attend",
           [](Model& model, nb::handle attention, nb::handle packed, int qkv, int out) {
             model.add_attend(to_attention(attention, packed), to_rope(attention),
                              field<int>(attention, "layer"), qkv, out);
           })
      .def(
          "add_normalise",
          [](Model& model, nb::handle norm, int size, int first, int width, nb::handle scale, int x,
             int out, bool accumulate) {
            model.add_normalise({to_norm(norm), size, width}, first, floats_or_null(scale), x, out,
                                accumulate);
          },
          "norm"_a, "size"_a, "first"_a, "width"_a, "scale"_a.none(), "x"_a, "out"_a,
          "accumulate"_a)
      .def("add_route",
           [](Model& model, nb::handle experts, nb::handle norm, nb::handle packed, int x, int out,
              bool accumulate) {
             model.add_route(to_experts(experts, norm, packed), x, out, accumulate);
           })
      .def("add_recur", [](Model& model, nb::handle recurrence, nb::handle packed, int x,
                           int out) { model.add_recur(to_recurrence(recurrence, packed), x, out); })
      .def("set_head",
           [](Model& model, nb::handle matrix, nb::handle norm, nb::handle adapters, float cap,
              int x) { model.set_head(to_linear(matrix, norm, adapters), cap, x); })
      .def("run", run)
      .def("read_pages", read_pages)
      .def("write_pages", write_pages)
      .def("page_bytes", &Model::page_bytes)
      .def("windowed_bytes", [](Model& model) { return model.cache(true).page_bytes(); })
      .def("state_bytes", &Model::state_bytes)
      .def("sharing",
           [](const Model& model) {
             const Sharing& s = model.sharing();
             return nb::make_tuple(s.barriers, s.thin, s.seconds);
           })
      .def("seconds", [](const Model& model) {
        const Seconds& s = model.seconds();
        return std::vector<double>{s.embedding, s.rounding,   s.matmul, s.caching, s.attention,
                                   s.routing,   s.recurrence, s.head,   s.sampling};
      });
}

}  // namespace
}  // namespace rowmill

NB_MODULE(_kernels, module) {
  nb::set_leak_warnings(false);  // a script may end with its model open
  rowmill::bind_model(module);
  rowmill::bind_panels(module);
  module.def("peak_ops_per_second", rowmill::peak_ops_per_second);
  module.def("bytes_per_second", rowmill::bytes_per_second);
  module.def("byte_layout", [](const std::string& isa) {
    const rowmill::ByteLayout layout = rowmill::kernels_named(isa).bytes;
    return nb::make_tuple(layout.run, layout.offset);
  });
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const rowmill::Kernels* kernels : rowmill::usable_kernels())
      names.push_back(kernels->name);
    return names;
  });
}
