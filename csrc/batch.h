// A step, checked and put in the order that the kernels want.
#pragma once

#include <vector>

#include "kernels.h"

namespace rowmill {

using Ints = std::vector<int32_t>;

// The arrays of backends/step.py's Step.
struct Step {
  Ints tokens, positions, starts, page_tables, adapters, copy_from, copy_to, outputs;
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
  Batch(const Step& step, int adapter_count, int rotation_size);

  Ints ids;  // of `all`
  Rows all, outputs;
  Ints queries;  // for each of `outputs`, its place among the step's
  Ints tables;
  std::vector<float> rotations;  // [tokens][rotation_size], for the model to fill
  int last_page = 0;
};

}  // namespace rowmill
