#include "head.h"

#include <algorithm>

namespace rowmill {
namespace {

constexpr int kLogitRows = 64;  // at a time: 39 MB for a vocabulary of 150,000

}  // namespace

Head::Head(Linear linear, float cap, int vocabulary, const Kernels& kernels, Pool& pool,
           Multiplier& multiplier, Seconds& seconds)
    : linear_(std::move(linear)),
      cap_(cap),
      vocabulary_(vocabulary),
      kernels_(kernels),
      pool_(pool),
      multiplier_(multiplier),
      seconds_(seconds),
      scratch_(pool.threads()) {
  scratch_.reserve(
      std::max(sampling_scratch_floats(vocabulary), 2 * stride_for(linear_.matrix.inputs)));
}

void Head::answer(const Batch& batch, Tensor x, std::vector<Query>& queries) {
  const int outputs = batch.outputs.count();
  for (int first = 0, left = divide_up(outputs, kLogitRows); left > 0; --left) {
    const int rows = (outputs - first) / left;
    answer_rows(batch, x, first, rows, queries);
    first += rows;
  }
}

// Takes the rounding out of each probed logit. An adapter's term is known only as a part of the
// logit, so then, or where the input has 16 bits, only what the weights lost is added back.
void Head::refine(Query& query, const float* x, float* scratch) const {
  const Matrix& matrix = linear_.matrix;
  const bool afresh = (matrix.format == Format::w8a8 || matrix.format == Format::blocks) &&
                      std::none_of(linear_.adapters.begin(), linear_.adapters.end(),
                                   [](const auto& term) { return term.has_value(); });
  float* const rounded = scratch + row_floats(matrix.inputs);
  kernels_.normalise(x, matrix.inputs, linear_.norm, scratch);
  for (size_t index = 0; index < query.probed.size(); ++index) {
    const int token = query.probed[index];
    if (afresh) {
      query.logits[index] = matrix.bias ? matrix.bias[token] : 0;
    } else {
      unpack_weights(kernels_, matrix, token, rounded);
    }
    const float* const counted = afresh ? matrix.centre : rounded;
    float missing = 0;
    for (int at = 0; at < matrix.inputs; ++at)
      missing += scratch[at] * (query.exact_rows[index][at] - counted[at]);
    query.logits[index] += missing;
  }
}

// The product leaves out the `centre`, which shifts every logit alike. A cap needs it back.
void Head::soft_cap(Query& query, const float* x, float* whole_row, float* scratch) const {
  const Matrix& matrix = linear_.matrix;
  float shift = 0;
  if (matrix.centre) {
    kernels_.normalise(x, matrix.inputs, linear_.norm, scratch);
    for (int at = 0; at < matrix.inputs; ++at) shift += scratch[at] * matrix.centre[at];
  }
  if (whole_row) kernels_.soft_cap(whole_row, vocabulary_, shift, cap_);
  for (size_t at = 0; at < query.logits.size(); at += kLanes) {
    const size_t count = std::min<size_t>(kLanes, query.logits.size() - at);
    float lanes[kLanes] = {};
    std::copy_n(&query.logits[at], count, lanes);
    kernels_.soft_cap(lanes, kLanes, shift, cap_);
    std::copy_n(lanes, count, &query.logits[at]);
  }
}

void Head::answer_rows(const Batch& batch, Tensor x, int first, int rows,
                       std::vector<Query>& queries) {
  const auto query_of = [&](int row) -> Query& { return queries[batch.queries[first + row]]; };
  const auto needs_every_logit = [&](const Query& query) {
    return query.probed.empty() || query.normalised ||
           (linear_.matrix.remainders && query.exact_rows.empty());
  };
  bool whole = false;  // otherwise only the blocks of the probed tokens are computed
  Ints blocks;
  for (int row = 0; row < rows; ++row) {
    whole |= needs_every_logit(query_of(row));
    for (const int token : query_of(row).probed) blocks.push_back(token / kColumns);
  }
  std::sort(blocks.begin(), blocks.end());
  blocks.erase(std::unique(blocks.begin(), blocks.end()), blocks.end());

  const size_t stride =
      stride_for(whole ? vocabulary_ : static_cast<int>(blocks.size()) * kColumns);
  const Tensor logits{logits_.reserve<float>(rows * stride), stride};
  Ints starts = batch.outputs.adapter_starts;
  for (int& start : starts) start = std::clamp(start - first, 0, rows);
  const Product product = multiplier_.apply(linear_, {x.row(first), x.stride}, starts, logits,
                                            false, seconds_.head, whole ? nullptr : &blocks);

  const Timed timed(seconds_.sampling);
  pool_.run(rows, [&](int row, int thread) {
    Query& query = query_of(row);
    float* const scratch = scratch_.of(thread);
    const auto pick_probed = [&] {
      for (size_t at = 0; at < query.probed.size(); ++at) {
        const int token = query.probed[at];
        const auto block = std::lower_bound(blocks.begin(), blocks.end(), token / kColumns);
        const size_t column =
            whole ? token : (block - blocks.begin()) * kColumns + token % kColumns;
        query.logits[at] = logits.row(row)[column];
      }
    };
    if (!query.exact_rows.empty()) {
      pick_probed();
      refine(query, x.row(first + row), scratch);
    }
    if (linear_.matrix.remainders && needs_every_logit(query)) {
      products_for(kernels_, linear_.matrix.format).sharpen(product, row, vocabulary_);
    }
    if (query.exact_rows.empty()) pick_probed();
    if (cap_ != 0) soft_cap(query, x.row(first + row), whole ? logits.row(row) : nullptr, scratch);
    if (query.probed.empty()) draw(kernels_.sampler, logits.row(row), vocabulary_, query, scratch);
    if (query.normalised) to_logprobs(kernels_.sampler, logits.row(row), vocabulary_, query);
  });
}

}  // namespace rowmill
