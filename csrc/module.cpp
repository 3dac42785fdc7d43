// The Python binding. backends/cpu is its only caller, and keeps the weights alive.
#include <chrono>

#include "blocks_binding.h"
#include "convert.h"
#include "dispatch.h"

namespace rowmill {
namespace {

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

Paging to_paging(nb::handle own) {
  return {copied<int32_t>(own.attr("page_tables")), copied<int32_t>(own.attr("copy_from")),
          copied<int32_t>(own.attr("copy_to"))};
}

Step to_step(nb::handle asked, nb::handle pooled, const Shape& shape) {
  Step step;
  step.tokens = copied<int32_t>(asked.attr("tokens"));
  step.positions = copied<int32_t>(asked.attr("positions"));
  step.starts = copied<int32_t>(asked.attr("starts"));
  step.adapters = copied<int32_t>(asked.attr("adapters"));
  step.outputs = copied<int32_t>(asked.attr("outputs"));
  step.plain = to_paging(asked);
  if (const nb::object own = asked.attr("windowed"); !own.is_none()) step.windowed = to_paging(own);
  if (const nb::object states = asked.attr("states"); !states.is_none()) {
    step.before = copied<int32_t>(states.attr("before"));
    step.after = copied<int32_t>(states.attr("after"));
  }
  if (const nb::object own = asked.attr("long"); !own.is_none()) {
    const Array<bool> flags = array<bool>(own);
    step.long_rope.assign(flags.data(), flags.data() + flags.size());
  }
  for (nb::handle span : asked.attr("spans")) {
    step.spans.push_back(to_span(span, pooled[step.spans.size()], shape.hidden));
  }
  step.depth = nb::cast<std::optional<int>>(asked.attr("depth")).value_or(shape.layers);
  return step;
}

// `exact` has for each query a list of the head's unrounded rows, which may be empty.
// `pooled` has for each span a Pooled, whose arrays are filled in place.
// The last three are the classes of backends/step.py, to answer with.
nb::list run(Model& model, nb::handle asked, nb::handle exact, nb::handle pooled, nb::handle choice,
             nb::handle candidate, nb::handle scores) {
  const Step step = to_step(asked, pooled, model.shape());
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
  const size_t size = model.page_bytes();
  auto data = nb::steal<nb::bytes>(PyBytes_FromStringAndSize(nullptr, pages.size() * size));
  if (!data.is_valid()) throw nb::python_error();
  char* out = PyBytes_AsString(data.ptr());
  for (const int page : pages) {
    for (const bool windowed : {false, true}) {
      model.cache(windowed).read(page, tokens, out);
      out += model.cache(windowed).page_bytes();
    }
    tokens -= kLanes;
  }
  return data;
}

void write_pages(Model& model, const Ints& pages, const Array<uint8_t>& data) {
  const size_t size = model.page_bytes();
  if (data.size() != pages.size() * size) throw std::invalid_argument("these are not whole pages");
  const char* from = reinterpret_cast<const char*>(data.data());
  for (const int page : pages) {
    for (const bool windowed : {false, true}) {
      model.cache(windowed).write(page, from);
      from += model.cache(windowed).page_bytes();
    }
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

double peak_ops_per_second(const std::string& isa, const std::string& format, int threads) {
  const Products& products = products_for(kernels_named(isa), to_format(format));
  if (!products.spin) throw std::invalid_argument(isa + " has no " + format);
  return best_rate(threads, 5, [&](Pool& pool) {
    std::vector<double> operations(64 * threads);
    pool.run(64 * threads, [&](int task, int) {
      float sink[2 * kLanes] = {};
      operations[task] = products.spin(1 << 16, sink);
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
  rowmill::bind_blocks(module);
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
