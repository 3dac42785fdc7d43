// The Python binding. backends/cpu is its only caller, and keeps the weights alive.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <chrono>
#include <stdexcept>

#include "dispatch.h"
#include "model.h"

namespace nb = nanobind;

namespace rowmill {
namespace {

template <class T>
using Array = nb::ndarray<const T, nb::c_contig, nb::device::cpu>;

template <class T>
Array<T> array(nb::handle object) {  // never a converted copy, whose data would not outlive it
  return nb::cast<Array<T>>(object, false);
}

template <class T>
std::vector<T> copied(nb::handle object) {
  const Array<T> values = array<T>(object);
  return {values.data(), values.data() + values.size()};
}

const float* floats_or_null(nb::handle object) {
  return object.is_none() ? nullptr : array<float>(object).data();
}

Matrix to_matrix(nb::handle packed) {
  const Array<uint8_t> blocks = array<uint8_t>(packed.attr("blocks"));
  const auto activation = nb::cast<std::string>(packed.attr("activation"));
  return {reinterpret_cast<const char*>(blocks.data()),
          floats_or_null(packed.attr("bias")),
          floats_or_null(packed.attr("balance")),
          floats_or_null(packed.attr("centre")),
          blocks.shape(1),
          static_cast<int>(blocks.shape(0)),
          nb::cast<int>(packed.attr("inputs")),
          nb::cast<int>(packed.attr("group")),
          activation == "swiglu" ? Activation::swiglu
          : activation == "none" ? Activation::none
                                 : Activation::gelu_tanh};
}

Norm to_norm(nb::handle norm) {
  if (norm.is_none()) return {};
  return {floats_or_null(norm.attr("gain")), floats_or_null(norm.attr("bias")),
          nb::cast<float>(norm.attr("eps"))};
}

Linear to_linear(nb::handle matrix, nb::handle norm, nb::handle adapters) {
  Linear linear{to_matrix(matrix), to_norm(norm), {}};
  for (nb::handle term : adapters) {
    linear.adapters.emplace_back();
    if (!term.is_none()) {
      linear.adapters.back() = LowRank{to_matrix(term.attr("down")), to_matrix(term.attr("up"))};
    }
  }
  return linear;
}

Query to_query(nb::handle asked, int vocabulary) {
  const auto checked = [&](Ints tokens) {
    if (std::any_of(tokens.begin(), tokens.end(),
                    [&](int t) { return t < 0 || t >= vocabulary; })) {
      throw std::out_of_range("a token is not in the vocabulary");
    }
    return tokens;
  };
  Query query;
  if (!nb::hasattr(asked, "temperature")) {
    query.probed = checked(nb::cast<Ints>(asked.attr("tokens")));
    query.logits.resize(query.probed.size());
    query.normalised = nb::cast<bool>(asked.attr("normalised"));
    return query;
  }
  query.temperature = nb::cast<double>(asked.attr("temperature"));
  query.top_p = nb::cast<double>(asked.attr("top_p"));
  query.min_p = nb::cast<double>(asked.attr("min_p"));
  query.uniform = nb::cast<double>(asked.attr("uniform"));
  if (!nb::try_cast(asked.attr("top_k"), query.top_k)) query.top_k = 0;  // beyond any vocabulary
  query.alternatives.resize(std::clamp(nb::cast<int>(asked.attr("alternatives")), 0, vocabulary));
  if (const nb::object edits = asked.attr("edits"); !edits.is_none()) {
    const nb::object allowed = edits.attr("allowed");
    query.edits = Edits{
        checked(copied<int32_t>(edits.attr("penalised"))), nb::cast<float>(edits.attr("penalty")),
        checked(copied<int32_t>(edits.attr("biased"))), copied<float>(edits.attr("bias")),
        allowed.is_none() ? Ints{} : copied<int32_t>(allowed)};
    if (query.edits->bias.size() != query.edits->biased.size() ||
        (!allowed.is_none() &&
         query.edits->allowed.size() * 32 < static_cast<size_t>(vocabulary))) {
      throw std::invalid_argument("the edits' arrays are too short");
    }
  }
  return query;
}

template <class T>
T* writable(nb::handle object, size_t size) {
  const auto values = nb::cast<nb::ndarray<T, nb::c_contig, nb::device::cpu>>(object, false);
  if (values.size() != size) throw std::invalid_argument("a span's array has the wrong size");
  return values.data();
}

Span to_span(nb::handle asked, nb::handle pooled, int width) {
  const auto layers = nb::cast<Ints>(asked.attr("layers"));
  return {nb::cast<int>(asked.attr("start")), nb::cast<int>(asked.attr("stop")), layers,
          writable<double>(pooled.attr("sums"), layers.size() * width),
          writable<float>(pooled.attr("last"), layers.size() * width)};
}

// `exact` has for each query a list of the head's unrounded rows, which may be empty.
// `pooled` has for each span a Pooled, whose arrays are filled in place.
// The last three are the classes of backends/step.py, to answer with.
nb::list run(Model& model, nb::handle asked, nb::handle exact, nb::handle pooled, nb::handle choice,
             nb::handle candidate, nb::handle scores) {
  const auto ints = [&](const char* name) { return copied<int32_t>(asked.attr(name)); };
  std::vector<Span> spans;
  for (nb::handle span : asked.attr("spans")) {
    spans.push_back(to_span(span, pooled[spans.size()], model.width()));
  }
  const int depth =
      nb::cast<std::optional<int>>(asked.attr("depth")).value_or(model.shape().layers);
  const Step step{ints("tokens"),   ints("positions"), ints("starts"),  ints("page_tables"),
                  ints("adapters"), ints("copy_from"), ints("copy_to"), ints("outputs"),
                  std::move(spans), depth};
  std::vector<Query> queries;
  for (nb::handle query : asked.attr("queries")) {
    queries.push_back(to_query(query, model.shape().vocabulary));
    for (nb::handle row : exact[queries.size() - 1])
      queries.back().exact_rows.push_back(array<float>(row).data());
  }
  {
    const nb::gil_scoped_release unlocked;
    model.run(step, queries);
  }
  nb::list answers;
  for (const Query& query : queries) {
    nb::list items;
    for (const float logit : query.logits) items.append(logit);
    for (const Candidate& other : query.alternatives)
      items.append(candidate(other.token, other.logprob));
    answers.append(query.probed.empty()
                       ? choice(query.chosen.token, query.chosen.logprob, nb::tuple(items))
                       : scores(nb::tuple(items)));
  }
  return answers;
}

nb::bytes read_pages(Model& model, const Ints& pages, int tokens) {
  const size_t size = model.cache().page_bytes();
  auto data = nb::steal<nb::bytes>(PyBytes_FromStringAndSize(nullptr, pages.size() * size));
  if (!data.is_valid()) throw nb::python_error();
  char* out = PyBytes_AsString(data.ptr());
  for (const int page : pages) {
    model.cache().read(page, tokens, out);
    out += size;
    tokens -= kLanes;
  }
  return data;
}

void write_pages(Model& model, const Ints& pages, const Array<uint8_t>& data) {
  const size_t size = model.cache().page_bytes();
  if (data.size() != pages.size() * size) throw std::invalid_argument("these are not whole pages");
  for (size_t at = 0; at < pages.size(); ++at) {
    model.cache().write(pages[at], reinterpret_cast<const char*>(data.data()) + at * size);
  }
}

// The best of `rounds` rates, in what `work` returns a second.
template <class Work>
double best_rate(int threads, int rounds, const Work& work) {
  const nb::gil_scoped_release unlocked;
  Pool pool(threads);
  double best = 0;
  for (int round = 0; round < rounds; ++round) {
    const auto start = std::chrono::steady_clock::now();
    const double amount = work(pool);
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    best = std::max(best, amount / taken.count());
  }
  return best;
}

double peak_ops_per_second(const std::string& isa, bool int8, int threads) {
  const Arithmetic& arithmetic = int8 ? kernels_named(isa).int8 : kernels_named(isa).float32;
  return best_rate(threads, 5, [&](Pool& pool) {
    std::vector<double> operations(64 * threads);
    pool.run(64 * threads, [&](int task, int) {
      float sink[2 * kLanes] = {};
      operations[task] = arithmetic.spin(1 << 16, sink);
    });
    return operations[0] * static_cast<double>(operations.size());
  });
}

double bytes_per_second(const std::string& isa, int threads, size_t bytes) {
  constexpr size_t kFloats = 1 << 18;  // in a task
  const Kernels& kernels = kernels_named(isa);
  const int tasks = static_cast<int>(bytes / sizeof(float) / kFloats) + 1;
  Buffer memory;
  float* data = memory.reserve<float>(tasks * kFloats);
  std::fill_n(data, tasks * kFloats, 1.0f);
  std::vector<float> found(tasks);
  return best_rate(threads, 4, [&](Pool& pool) {
    pool.run(tasks,
             [&](int task, int) { found[task] = kernels.read(data + task * kFloats, kFloats); });
    return static_cast<double>(tasks * kFloats * sizeof(float));
  });
}

void bind_model(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Model>(module, "Model")
      .def("__init__",
           [](Model* self, const std::string& isa, bool int8, int threads, nb::handle shape,
              int adapters) {
             const auto size = [&](const char* name) { return nb::cast<int>(shape.attr(name)); };
             new (self) Model(kernels_named(isa), int8, std::max(threads, 1),
                              {size("layers"), size("kv_heads"), size("head_size"),
                               size("vocabulary"), adapters});
           })
      .def("add_tensor", &Model::add_tensor)
      .def("add_outputs", &Model::add_outputs)
      .def("add_tap", &Model::add_tap)
      .def("set_rope", &Model::set_rope)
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
      .def(
          "add_attend",
          [](Model& model, nb::handle attention, nb::handle q_norm, nb::handle k_norm, int qkv,
             int out) {
            const auto size = [&](const char* name) { return nb::cast<int>(attention.attr(name)); };
            model.add_attend(
                {size("heads"), size("kv_heads"), size("head_size"),
                 nb::cast<float>(attention.attr("scale")), to_norm(q_norm), to_norm(k_norm), 0, 0},
                size("layer"), qkv, out);
          },
          "attention"_a, "q_norm"_a.none(), "k_norm"_a.none(), "qkv"_a, "out"_a)
      .def("set_head", [](Model& model, nb::handle matrix, nb::handle norm, nb::handle adapters,
                          int x) { model.set_head(to_linear(matrix, norm, adapters), x); })
      .def("run", run)
      .def("read_pages", read_pages)
      .def("write_pages", write_pages)
      .def("page_bytes", [](Model& model) { return model.cache().page_bytes(); })
      .def("seconds", [](const Model& model) {
        const Seconds& s = model.seconds();
        return std::vector<double>{s.embedding, s.rounding, s.matmul,  s.caching,
                                   s.attention, s.head,     s.sampling};
      });
}

}  // namespace
}  // namespace rowmill

NB_MODULE(_kernels, module) {
  nb::set_leak_warnings(false);  // a script may end with its model open
  rowmill::bind_model(module);
  module.def("peak_ops_per_second", rowmill::peak_ops_per_second);
  module.def("bytes_per_second", rowmill::bytes_per_second);
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const rowmill::Kernels* kernels : rowmill::usable_kernels())
      names.push_back(kernels->name);
    return names;
  });
}
