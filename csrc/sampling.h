// Choosing a token from a row of logits. backends/sampling.py defines what each setting means.
#pragma once

#include <optional>
#include <vector>

#include "batch.h"

namespace rowmill {

struct Edits {
  Ints penalised;
  float penalty;
  Ints biased;
  std::vector<float> bias;
  Ints allowed;  // a bit for each token, or empty
};

struct Candidate {
  int token;
  double logprob;
};

// What is asked of one row of logits, with room for the answer.
struct Query {
  Ints probed;                           // if any, their `logits` are wanted, and nothing is drawn
  std::vector<const float*> exact_rows;  // of the head, for each of `probed`; or empty
  bool normalised = false;               // `logits` are wanted as log-probabilities
  double temperature = 0, top_p = 1, min_p = 0, uniform = 0;
  int64_t top_k = 0;
  std::optional<Edits> edits;

  std::vector<float> logits;
  Candidate chosen{};
  std::vector<Candidate> alternatives;
};

inline size_t sampling_scratch_floats(int vocabulary) {
  return 2 * (static_cast<size_t>(round_up(vocabulary, kLanes)) + 2 * kLanes);
}

// `logits` has room for a multiple of 16.
void draw(const Sampler& sampler, float* logits, int vocabulary, Query& query, float* scratch);

// Turns `query.logits` into log-probabilities. `logits` is their whole row, as for `draw`.
void to_logprobs(const Sampler& sampler, float* logits, int vocabulary, Query& query);

}  // namespace rowmill
