// Python's descriptions of weights and operations, as the model takes them. They are not copied.
#pragma once

#include "binding/values.h"
#include "model.h"

namespace rowmill {

inline Format to_format(const std::string& name) {
  return to_enum<Format>(name, {"float32", "w8a16", "w16a16", "w8a8", "blocks"});
}

inline Matrix to_matrix(nb::handle packed) {
  const Array<uint8_t> blocks = array<uint8_t>(packed.attr("blocks"));
  const nb::object remainders = packed.attr("remainders");
  const nb::object table = packed.attr("panels");
  const Array<int64_t> panels = table.is_none() ? Array<int64_t>() : array<int64_t>(table);
  return {reinterpret_cast<const char*>(blocks.data()),
          floats_or_null(packed.attr("bias")),
          floats_or_null(packed.attr("balance")),
          floats_or_null(packed.attr("centre")),
          blocks.shape(1),
          static_cast<int>(table.is_none() ? blocks.shape(0) : panels.shape(0) / 2),
          field<int>(packed, "inputs"),
          field<int>(packed, "group"),
          to_enum<Activation>(
              field<std::string>(packed, "activation"),
              {"none", "gelu_tanh", "gelu", "sigmoid", "swiglu", "geglu", "clamped_swiglu"}),
          field<float>(packed, "limit"),
          to_format(field<std::string>(packed, "format")),
          remainders.is_none() ? nullptr
                               : reinterpret_cast<const char*>(array<uint8_t>(remainders).data()),
          reinterpret_cast<const Panel*>(panels.data())};
}

inline Norm to_norm(nb::handle norm) {
  if (norm.is_none()) return {};
  return {floats_or_null(norm.attr("gain")), floats_or_null(norm.attr("bias")),
          field<float>(norm, "eps")};
}

inline Linear to_linear(nb::handle matrix, nb::handle norm, nb::handle adapters) {
  Linear linear{to_matrix(matrix), to_norm(norm), {}};
  for (nb::handle term : adapters) {
    linear.adapters.emplace_back();
    if (!term.is_none()) {
      linear.adapters.back() = LowRank{to_matrix(term.attr("down")), to_matrix(term.attr("up"))};
    }
  }
  return linear;
}

inline Shape to_shape(nb::handle shape, const std::vector<std::string>& formats, int adapters) {
  std::vector<LayerCache> caches;
  for (nb::handle cache : shape.attr("caches")) {
    caches.push_back(
        {field<int>(cache, "kv_heads"), field<int>(cache, "head_size"),
         field<int>(cache, "window") > 0,
         to_enum<CacheFormat>(formats.at(caches.size()), {"float32", "int16", "int8"})});
  }
  return {field<int>(shape, "layers"),
          field<int>(shape, "narrow_from"),
          field<int>(shape, "hidden"),
          field<int>(shape, "vocabulary"),
          adapters,
          caches};
}

// In the rest, `packed` maps a weight to its packed form, and None to None.

inline Attention to_attention(nb::handle own, nb::handle packed) {
  Attention attention{};
  attention.heads = field<int>(own, "heads");
  attention.kv_heads = field<int>(own, "kv_heads");
  attention.head_size = field<int>(own, "head_size");
  attention.scale = field<float>(own, "scale");
  attention.q_norm = to_norm(packed[own.attr("q_norm")]);
  attention.k_norm = to_norm(packed[own.attr("k_norm")]);
  attention.v_norm = to_norm(packed[own.attr("v_norm")]);
  if (const nb::object growth = own.attr("growth"); !growth.is_none()) {
    attention.growth_rate = field<float>(growth, "rate");
    attention.growth_span = field<int>(growth, "span");
  }
  attention.cap = field<float>(own, "cap");
  attention.window = field<int>(own, "window");
  attention.sinks = floats_or_null(packed[own.attr("sinks")]);
  attention.causal = field<bool>(own, "causal");
  attention.gated = field<bool>(own, "gated");
  attention.borrowed = field<bool>(own, "borrowed");
  return attention;
}

inline Rope to_rope(nb::handle attention) {
  const nb::object rope = attention.attr("rope"), long_rope = attention.attr("long_rope");
  if (rope.is_none()) return {};
  return {copied<float>(rope), copied<float>(long_rope.is_none() ? rope : long_rope),
          field<float>(attention, "rope_gain")};
}

inline Experts to_experts(nb::handle own, nb::handle norm, nb::handle packed) {
  const nb::object router_norm = own.attr("router_norm");
  Experts experts{{to_matrix(packed[own.attr("router")]),
                   to_norm(packed[router_norm.is_none() ? norm : nb::handle(router_norm)]),
                   {}},
                  to_norm(packed[norm]),
                  {},
                  field<int>(own, "active"),
                  field<bool>(own, "renormalised"),
                  floats_or_null(packed[own.attr("scales")])};
  for (nb::handle expert : own.attr("experts")) {
    experts.experts.push_back(
        {to_matrix(packed[expert.attr("up")]), to_matrix(packed[expert.attr("down")])});
    const Expert &first = experts.experts.front(), &own = experts.experts.back();
    if (own.up.format != first.up.format || own.down.format != first.down.format) {
      throw std::invalid_argument("a layer's experts share their inputs' room, and so a format");
    }
  }
  return experts;
}

inline Recurrence to_recurrence(nb::handle own, nb::handle packed) {
  using Kind = Recurrence::Kind;
  const auto values = [&](nb::handle of, const char* name) {
    return floats_or_null(packed[of.attr(name)]);
  };
  Recurrence layer{};
  layer.kind = to_enum<Kind>(field<std::string>(own.type(), "__name__"),
                             {"ShortConvolution", "Mamba2", "DeltaRule"});
  const nb::object convolution = own.attr("convolution");
  const Array<float> kernel = array<float>(packed[convolution.attr("kernel")]);
  layer.convolution = {kernel.data(), values(convolution, "bias"),
                       static_cast<int>(kernel.shape(0)), static_cast<int>(kernel.shape(2))};
  if (layer.kind == Kind::short_convolution) return layer;
  const bool mamba = layer.kind == Kind::mamba2;
  layer.heads = field<int>(own, "heads");
  layer.head_size = field<int>(own, "head_size");
  layer.key_heads = field<int>(own, mamba ? "groups" : "key_heads");
  layer.key_size = field<int>(own, mamba ? "state_size" : "key_size");
  layer.dt_bias = values(own, "dt_bias");
  layer.a_log = values(own, "a_log");
  layer.skip = mamba ? values(own, "skip") : nullptr;
  layer.norm = to_norm(packed[own.attr("norm")]);
  return layer;
}

}  // namespace rowmill
