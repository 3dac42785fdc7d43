// A step, checked and put in the order that the kernels want.
#pragma once

#include <optional>
#include <vector>

#include "kernels.h"

namespace rowmill {

using Ints = std::vector<int32_t>;

// Tokens of one sequence whose hidden states are pooled. The arrays are the caller's.
struct Span {
  int start, stop;
  Ints layers;
  double* sums;  // [layers][width], added to
  float* last;   // [layers][width]
};

struct Paging {
  Ints page_tables, copy_from, copy_to;
};

// The arrays of backends/step.py's Step.
struct Step {
  Ints tokens, positions, starts, adapters, outputs;
  Paging plain;
  std::optional<Paging> windowed;
  Ints before, after;  // of its States, or empty
  Ints long_rope;      // 1 or 0 for each sequence, or empty
  std::vector<Span> spans;
  int depth;  // layers to run

  const Paging& paging(bool window) const { return window && windowed ? *windowed : plain; }
};

// Tokens that are the rows of a tensor.
struct Rows {
  std::vector<Token> tokens;
  Ints adapter_starts;  // [adapters + 1]

  int count() const { return static_cast<int>(tokens.size()); }
};

// One sequence's rows.
struct Chunk {
  int first, count;
  int position;  // of its first token
  bool long_rope;
  std::optional<int> before, after;  // states; at position 0 there is none before
};

// A Paging's tables, checked and padded to whole blocks.
struct PageTables {
  PageTables() = default;
  PageTables(const Paging& paging, const Step& step);

  const int32_t* of(size_t sequence) const { return pages.data() + sequence * stride; }

  Ints pages;
  int stride = 0;
  int last_page = 0;  // that the step touches
};

// Sequences are sorted by adapter and then by page table: each adapter has one stretch of rows,
// and those that share a prefix are neighbours.
struct Batch {
  Batch(const Step& step, int layers, int narrow_from, int adapter_count, int rotation_size);

  const Chunk& chunk_of(int row) const;

  Ints ids;  // of `all`
  Rows all, outputs;
  Ints queries;               // for each of `outputs`, its place among the step's
  Ints row_of;                // for each of the step's tokens, its place in `all`
  std::vector<Chunk> chunks;  // in the order of their rows; none is empty
  // Layers from `narrow_from` on are computed for the outputs alone, unless a span pools one.
  bool narrows = true;
  bool stopped = false;  // the step's depth is reached
  PageTables plain, windowed;
  std::vector<float> rotations;  // [tokens][rotation_size], for the model to fill
};

}  // namespace rowmill
