#include "batch.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

namespace rowmill {
namespace {

void require(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(what);
}

bool within(const Ints& values, int64_t stop) {
  return std::all_of(values.begin(), values.end(), [&](int v) { return 0 <= v && v < stop; });
}

}  // namespace

Batch::Batch(const Step& step, int layers, int adapter_count, int rotation_size) {
  const size_t sequences = step.adapters.size(), count = step.tokens.size();
  require(sequences > 0 && step.starts.size() == sequences + 1 && step.positions.size() == count &&
              step.starts.front() == 0 && static_cast<size_t>(step.starts.back()) == count &&
              std::is_sorted(step.starts.begin(), step.starts.end()) &&
              step.page_tables.size() % sequences == 0 && !step.page_tables.empty() &&
              step.copy_from.size() == step.copy_to.size(),
          "the step's arrays do not agree in size");
  const int width = static_cast<int>(step.page_tables.size() / sequences);
  const int stride = round_up(width, kBlockPages);
  last_page = *std::max_element(step.page_tables.begin(), step.page_tables.end());
  require(within(step.page_tables, INT32_MAX / kLanes), "a page id is out of range");
  require(within(step.positions, int64_t{width} * kLanes), "a position has no page");
  require(within(step.adapters, adapter_count), "there is no such adapter");
  require(within(step.outputs, count), "an output is not one of the tokens");
  for (const Ints* slots : {&step.copy_from, &step.copy_to}) {
    require(within(*slots, INT32_MAX), "a slot is out of range");
    for (const int slot : *slots) last_page = std::max(last_page, slot / kLanes);
  }

  require(step.depth == layers || step.outputs.empty(), "logits need every layer");
  for (const Span& span : step.spans) {
    const auto next = std::upper_bound(step.starts.begin(), step.starts.end(), span.start);
    require(0 <= span.start && span.start < span.stop && next != step.starts.end() &&
                span.stop <= *next,
            "a span is not within one sequence");
    for (const int layer : span.layers) {
      require(0 < layer && layer <= step.depth, "a span's layer is not computed");
      narrows &= layer < layers;
    }
  }

  row_of.resize(count);
  tables.resize(sequences * stride);
  const auto table = [&](size_t sequence) { return tables.data() + sequence * stride; };
  for (size_t sequence = 0; sequence < sequences; ++sequence) {
    std::copy_n(step.page_tables.data() + sequence * width, width, table(sequence));
  }
  Ints order(sequences);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) {
    if (step.adapters[a] != step.adapters[b]) return step.adapters[a] < step.adapters[b];
    return std::lexicographical_compare(table(a), table(a + 1), table(b), table(b + 1));
  });

  Ints query_of(count, -1);
  for (size_t query = 0; query < step.outputs.size(); ++query) {
    query_of[step.outputs[query]] = static_cast<int>(query);
  }
  rotations.resize(count * rotation_size);
  all.adapter_starts = outputs.adapter_starts = Ints(adapter_count + 1, 0);
  for (const int sequence : order) {
    const int after = step.adapters[sequence] + 1;
    for (int index = step.starts[sequence]; index < step.starts[sequence + 1]; ++index) {
      const size_t row = ids.size();
      const Token token{rotation_size ? &rotations[row * rotation_size] : nullptr, table(sequence),
                        step.positions[index], static_cast<int>(row)};
      row_of[index] = token.row;
      ids.push_back(step.tokens[index]);
      all.tokens.push_back(token);
      ++all.adapter_starts[after];
      if (query_of[index] >= 0) {
        queries.push_back(query_of[index]);
        outputs.tokens.push_back(token);
        ++outputs.adapter_starts[after];
      }
    }
  }
  require(queries.size() == step.outputs.size(), "an output is listed twice");
  for (Ints* starts : {&all.adapter_starts, &outputs.adapter_starts}) {
    std::partial_sum(starts->begin(), starts->end(), starts->begin());
  }
}

}  // namespace rowmill
