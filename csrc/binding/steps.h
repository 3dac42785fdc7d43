// A loaded model's calls: a step in and its answers out, and whole pages of the cache.
#pragma once

#include "binding/values.h"
#include "model.h"

namespace rowmill {

inline Query to_query(nb::handle asked, int vocabulary) {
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

inline Span to_span(nb::handle asked, nb::handle pooled, int width) {
  const auto layers = nb::cast<Ints>(asked.attr("layers"));
  return {nb::cast<int>(asked.attr("start")), nb::cast<int>(asked.attr("stop")), layers,
          writable<double>(pooled.attr("sums"), layers.size() * width),
          writable<float>(pooled.attr("last"), layers.size() * width)};
}

inline Paging to_paging(nb::handle own) {
  return {copied<int32_t>(own.attr("page_tables")), copied<int32_t>(own.attr("copy_from")),
          copied<int32_t>(own.attr("copy_to"))};
}

inline Step to_step(nb::handle asked, nb::handle pooled, const Shape& shape) {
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
inline nb::list run(Model& model, nb::handle asked, nb::handle exact, nb::handle pooled,
                    nb::handle choice, nb::handle candidate, nb::handle scores) {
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

inline nb::bytes read_pages(Model& model, const Ints& pages, int tokens) {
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

inline void write_pages(Model& model, const Ints& pages, const Array<uint8_t>& data) {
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

}  // namespace rowmill
