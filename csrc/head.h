// The output head: from the last hidden states to each query's token or logits.
#pragma once

#include <vector>

#include "linear.h"
#include "sampling.h"

namespace rowmill {

class Head {
 public:
  // A `cap` of 0 is none.
  Head(Linear linear, float cap, int vocabulary, const Kernels& kernels, Pool& pool,
       Multiplier& multiplier, Seconds& seconds);

  // `x` has a row for each of the batch's outputs.
  void answer(const Batch& batch, Tensor x, std::vector<Query>& queries);

 private:
  void answer_rows(const Batch& batch, Tensor x, int first, int rows, std::vector<Query>& queries);
  void refine(Query& query, const float* x, float* scratch) const;
  void soft_cap(Query& query, const float* x, float* whole_row, float* scratch) const;

  Linear linear_;
  float cap_;
  int vocabulary_;
  const Kernels& kernels_;
  Pool& pool_;
  Multiplier& multiplier_;
  Seconds& seconds_;
  Buffer logits_;
  Scratch scratch_;
};

}  // namespace rowmill
