#include "sampling.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace rowmill {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLeastMass = 1e-37f;  // above the padding's zeros, and not subnormal
constexpr int kStretch = 1024;

void edit(float* logits, int vocabulary, const Edits& edits) {
  for (const int token : edits.penalised) {
    float& logit = logits[token];
    logit = logit > 0 ? logit / edits.penalty : logit * edits.penalty;
  }
  for (size_t at = 0; at < edits.biased.size(); ++at) logits[edits.biased[at]] += edits.bias[at];
  if (edits.allowed.empty()) return;
  for (int first = 0; first < vocabulary; first += 32) {
    const auto word = static_cast<uint32_t>(edits.allowed[first / 32]);
    const int count = std::min(32, vocabulary - first);
    if (word == 0) {
      std::fill_n(logits + first, count, -kInfinity);
    } else if (word != ~0u) {
      for (int bit = 0; bit < count; ++bit) {
        if (!(word >> bit & 1)) logits[first + bit] = -kInfinity;
      }
    }
  }
}

// Likeliest first; among equals, the lowest id.
void find_likeliest(const float* logits, int vocabulary, double log_total,
                    std::vector<Candidate>& best) {
  if (best.empty()) return;
  std::fill(best.begin(), best.end(), Candidate{0, -HUGE_VAL});
  for (int token = 0; token < vocabulary; ++token) {
    if (logits[token] <= best.back().logprob) continue;
    size_t at = best.size() - 1;
    for (; at > 0 && best[at - 1].logprob < logits[token]; --at) best[at] = best[at - 1];
    best[at] = {token, logits[token]};
  }
  for (Candidate& candidate : best) candidate.logprob -= log_total;
}

// The token at which the running sum of the masses of at least `least` passes `target`.
int token_at(const Sampler& sampler, const float* mass, int count, float least, double target) {
  int first = 0;
  for (int at = 0; at < count; at += kStretch) {
    const double sum = sampler.total(mass + at, std::min(kStretch, count - at), least);
    if (sum > 0) first = at;
    if (sum > target) break;
    target = at + kStretch < count ? target - sum : HUGE_VAL;  // rounding left it past the end
  }
  int token = first;
  for (int at = first; at < std::min(first + kStretch, count) && target >= 0; ++at) {
    if (mass[at] >= least) {
      token = at;
      target -= mass[at];
    }
  }
  return token;
}

int sample(const Sampler& sampler, const float* mass, int count, double total, const Query& query,
           float* scratch) {
  float least = kLeastMass;
  if (query.min_p > least) {  // the likeliest token's mass is 1
    least = static_cast<float>(query.min_p);
    total = sampler.total(mass, count, least);
  }
  if (query.top_k > 0 && query.top_k < count) {
    least = sampler.threshold(mass, count, least, static_cast<double>(query.top_k), true, scratch);
    total = sampler.total(mass, count, least);
  }
  if (query.top_p < 1) {
    // Masses below this cannot add up to what top-p leaves out.
    const auto floor = static_cast<float>(0.99 * (1 - query.top_p) * total / count);
    const double wanted = std::max(query.top_p * total, 1e-30);
    least = sampler.threshold(mass, count, std::max(least, floor), wanted, false, scratch);
    total = sampler.total(mass, count, least);
  }
  return token_at(sampler, mass, count, least, query.uniform * total);
}

}  // namespace

void draw(const Sampler& sampler, float* logits, int vocabulary, Query& query, float* scratch) {
  const int count = round_up(vocabulary, kLanes);
  std::fill(logits + vocabulary, logits + count, -kInfinity);
  float* const mass = scratch;
  float* const spare = scratch + sampling_scratch_floats(vocabulary) / 2;

  float top = sampler.largest(logits, count);
  if (!std::isfinite(top)) {
    query.chosen = {0, std::numeric_limits<double>::quiet_NaN()};
    query.alternatives.clear();
    return;
  }
  const bool plain = query.temperature == 1 && !query.edits;  // the masses are the model's own
  double total = sampler.exponentiate(logits, count, top, 1, plain ? mass : nullptr);
  const double log_total = top + std::log(total);
  find_likeliest(logits, vocabulary, log_total, query.alternatives);

  const float* scores = logits;
  if (query.edits) {
    std::copy_n(logits, count, mass);
    edit(mass, vocabulary, *query.edits);
    scores = mass;
    top = sampler.largest(scores, count);
    if (!std::isfinite(top)) {
      query.chosen = {0, -HUGE_VAL};
      query.alternatives.clear();
      return;
    }
  }
  int token;
  if (query.temperature == 0) {
    token = sampler.find(scores, count, top);
  } else {
    const auto sharpness = static_cast<float>(std::min(1 / query.temperature, 1e30));
    if (!plain) total = sampler.exponentiate(scores, count, top, sharpness, mass);
    token = sample(sampler, mass, count, total, query, spare);
  }
  query.chosen = {token, logits[token] - log_total};
}

void to_logprobs(const Sampler& sampler, float* logits, int vocabulary, Query& query) {
  const int count = round_up(vocabulary, kLanes);
  std::fill(logits + vocabulary, logits + count, -kInfinity);
  // Refined logits count in the total too, or a probability could pass 1.
  for (size_t at = 0; at < query.probed.size(); ++at) logits[query.probed[at]] = query.logits[at];
  const float top = sampler.largest(logits, count);
  const double log_total =
      std::isfinite(top) ? top + std::log(sampler.exponentiate(logits, count, top, 1, nullptr))
                         : std::numeric_limits<double>::quiet_NaN();
  for (float& logit : query.logits) logit = static_cast<float>(logit - log_total);
}

}  // namespace rowmill
