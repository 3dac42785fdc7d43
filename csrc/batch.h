// A step, checked and put in the order that the kernels want.
#pragma once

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

// The arrays of backends/step.py's Step.
struct Step {
  Ints tokens, positions, starts, page_tables, adapters, copy_from, copy_to, outputs;
  std::vector<Span> spans;
  int depth;  // layers to run
};

// Tokens that are the rows of a tensor.
struct Rows {
  std::vector<Token> tokens;
  Ints adapter_starts;  // [adapters + 1]

  int count() const { return static_cast<int>(tokens.size()); }
};

// Sequences are sorted by adapter and then by page table: each adapter has one stretch of rows,
// and those that share a prefix are neighbours.
struct Batch {
  Batch(const Step& step, int layers, int adapter_count, int rotation_size);

  Ints ids;  // of `all`
  Rows all, outputs;
  Ints queries;  // for each of `outputs`, its place among the step's
  Ints row_of;   // for each of the step's tokens, its place in `all`
  // The last layer is computed for the outputs alone, unless a span pools it.
  bool narrows = true;
  bool stopped = false;  // the step's depth is reached
  Ints tables;
  std::vector<float> rotations;  // [tokens][rotation_size], for the model to fill
  int last_page = 0;
};

}  // namespace rowmill
