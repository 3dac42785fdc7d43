#include "batch.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

namespace rowmill {
namespace {

constexpr int kMaxStates = 1 << 24;

void require(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(what);
}

bool within(const Ints& values, int64_t stop) {
  return std::all_of(values.begin(), values.end(), [&](int v) { return 0 <= v && v < stop; });
}

Chunk make_chunk(const Step& step, int sequence, int first_row) {
  const int start = step.starts[sequence], count = step.starts[sequence + 1] - start;
  const bool long_rope = !step.long_rope.empty() && step.long_rope[sequence];
  Chunk chunk{first_row, count, step.positions[start], long_rope, {}, {}};
  for (int at = 0; at < count; ++at) {
    require(step.positions[start + at] - at == chunk.position, "positions are not consecutive");
  }
  if (!step.after.empty()) {
    chunk.after = step.after[sequence];
    if (chunk.position > 0) chunk.before = step.before[sequence];
    require(within({chunk.before.value_or(0), *chunk.after}, kMaxStates), "there is no such state");
  }
  return chunk;
}

}  // namespace

PageTables::PageTables(const Paging& paging, const Step& step) {
  const size_t sequences = step.adapters.size();
  const Ints& tables = paging.page_tables;
  require(tables.size() % sequences == 0 && !tables.empty() &&
              paging.copy_from.size() == paging.copy_to.size(),
          "the step's arrays do not agree in size");
  const int width = static_cast<int>(tables.size() / sequences);
  require(within(tables, INT32_MAX / kLanes), "a page id is out of range");
  require(within(step.positions, int64_t{width} * kLanes), "a position has no page");
  last_page = *std::max_element(tables.begin(), tables.end());
  for (const Ints* slots : {&paging.copy_from, &paging.copy_to}) {
    require(within(*slots, INT32_MAX), "a slot is out of range");
    for (const int slot : *slots) last_page = std::max(last_page, slot / kLanes);
  }
  stride = round_up(width, kBlockPages);
  pages.resize(sequences * stride);
  for (size_t sequence = 0; sequence < sequences; ++sequence) {
    std::copy_n(tables.data() + sequence * width, width, pages.data() + sequence * stride);
  }
}

Batch::Batch(const Step& step, int layers, int narrow_from, int adapter_count, int rotation_size) {
  const size_t sequences = step.adapters.size(), count = step.tokens.size();
  require(sequences > 0 && step.starts.size() == sequences + 1 && step.positions.size() == count &&
              step.starts.front() == 0 && static_cast<size_t>(step.starts.back()) == count &&
              std::is_sorted(step.starts.begin(), step.starts.end()) &&
              step.before.size() == step.after.size() &&
              (step.after.empty() || step.after.size() == sequences) &&
              (step.long_rope.empty() || step.long_rope.size() == sequences),
          "the step's arrays do not agree in size");
  plain = PageTables(step.plain, step);
  windowed = step.windowed ? PageTables(*step.windowed, step) : plain;
  require(within(step.adapters, adapter_count), "there is no such adapter");
  require(within(step.outputs, count), "an output is not one of the tokens");

  require(step.depth == layers || step.outputs.empty(), "logits need every layer");
  for (const Span& span : step.spans) {
    const auto next = std::upper_bound(step.starts.begin(), step.starts.end(), span.start);
    require(0 <= span.start && span.start < span.stop && next != step.starts.end() &&
                span.stop <= *next,
            "a span is not within one sequence");
    for (const int layer : span.layers) {
      require(0 < layer && layer <= step.depth, "a span's layer is not computed");
      narrows &= layer < narrow_from;
    }
  }

  row_of.resize(count);
  Ints order(sequences);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) {
    if (step.adapters[a] != step.adapters[b]) return step.adapters[a] < step.adapters[b];
    return std::lexicographical_compare(plain.of(a), plain.of(a + 1), plain.of(b), plain.of(b + 1));
  });

  Ints query_of(count, -1);
  for (size_t query = 0; query < step.outputs.size(); ++query) {
    query_of[step.outputs[query]] = static_cast<int>(query);
  }
  rotations.resize(count * rotation_size);
  all.adapter_starts = outputs.adapter_starts = Ints(adapter_count + 1, 0);
  for (const int sequence : order) {
    if (step.starts[sequence] == step.starts[sequence + 1]) continue;
    const Chunk& chunk = chunks.emplace_back(make_chunk(step, sequence, all.count()));
    const int after = step.adapters[sequence] + 1;
    for (int index = step.starts[sequence]; index < step.starts[sequence + 1]; ++index) {
      const size_t row = ids.size();
      const Token token{rotations.data() + row * rotation_size,
                        plain.of(sequence),
                        windowed.of(sequence),
                        step.positions[index],
                        chunk.position + chunk.count - 1,
                        static_cast<int>(row)};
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

const Chunk& Batch::chunk_of(int row) const {
  return *std::partition_point(chunks.begin(), chunks.end(),
                               [&](const Chunk& own) { return own.first + own.count <= row; });
}

}  // namespace rowmill
