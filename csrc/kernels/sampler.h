// The sampler's passes over a whole vocabulary.
#pragma once

#include "kernels/math.h"

namespace rowmill {
namespace {

// Sums term(0), term(16)... in floats over short stretches, and those in a double.
template <class Term>
ROWMILL_INLINE double sum_terms(int count, Term term) {
  double total = 0;
  for (int at = 0; at < count;) {
    const int stop = smaller(count, at + 1024);
    F even = splat(0), odd = splat(0);
    for (; at + kLanes < stop; at += 2 * kLanes) {
      even = add(even, term(at));
      odd = add(odd, term(at + kLanes));
    }
    for (; at < stop; at += kLanes) even = add(even, term(at));
    total += sum_of(add(even, odd));
  }
  return total;
}

float largest(const float* logits, int count) {
  F top = splat(-kInfinity);
  // With no plus infinity among them, the sum is NaN only if a logit is.
  const double sum = sum_terms(count, [&](int at) {
    prefetch<Level::second>(address_of(logits + at) + 4096);
    const F x = load(logits + at);
    top = max(top, x);
    return x;
  });
  return sum == sum ? max_of(top) : static_cast<float>(sum);
}

int find(const float* logits, int count, float value) {
  constexpr int kStretch = 8 * kLanes;
  int at = 0;
  for (; at + kStretch <= count; at += kStretch) {
    F top = load(logits + at);
    ROWMILL_UNROLL for (int more = kLanes; more < kStretch; more += kLanes) {
      top = max(top, load(logits + at + more));
    }
    if (max_of(top) >= value) break;
  }
  while (at < count - 1 && logits[at] != value) ++at;
  return at;
}

double exponentiate(const float* logits, int count, float top, float sharpness, float* mass) {
  const F shift = splat(top), factor = splat(sharpness * kLog2E);
  return sum_terms(count, [&](int at) {
    const F term = exp2_of(mul(sub(load(logits + at), shift), factor));
    if (mass) store(mass + at, term);
    return term;
  });
}

double total(const float* mass, int count, float least) {
  const F bar = splat(least);
  return sum_terms(count,
                   [&](int at) { return if_at_least(load(mass + at), bar, load(mass + at)); });
}

double number(const float* mass, int count, float least) {
  const F bar = splat(least), one = splat(1);
  return sum_terms(count, [&](int at) { return if_at_least(load(mass + at), bar, one); });
}

// Copies the masses in [low, high) to `out`, which may be `mass`, and pads them.
int keep_between(const float* mass, int count, float low, float high, float* out) {
  const F from = splat(low), to = splat(high);
  int kept = 0;
  for (int at = 0; at < count; at += kLanes)
    kept += store_between(out + kept, load(mass + at), from, to);
  store(out + kept, splat(0));
  return kept;
}

float median_of_few(const float* mass, int count) {
  constexpr int kFew = 9;
  float sorted[kFew];
  for (int taken = 0; taken < kFew; ++taken) {
    const float value = mass[static_cast<size_t>(count) * (2 * taken + 1) / (2 * kFew)];
    int at = taken;
    for (; at > 0 && sorted[at - 1] > value; --at) sorted[at] = sorted[at - 1];
    sorted[at] = value;
  }
  return sorted[kFew / 2];
}

// Quickselect with weights: each round keeps the half of the candidates that holds the answer.
float threshold(const float* mass, int count, float least, double wanted, bool by_number,
                float* scratch) {
  const auto measure = by_number ? number : total;
  float answer = least;
  count = keep_between(mass, count, least, kInfinity, scratch);
  while (count > 0) {
    const float pivot = median_of_few(scratch, count);
    const double reached = measure(scratch, count, pivot);
    if (reached >= wanted) {
      answer = pivot;
      count =
          keep_between(scratch, count, bits<float>(bits<uint32_t>(pivot) + 1), kInfinity, scratch);
    } else {
      wanted -= reached;
      count = keep_between(scratch, count, least, pivot, scratch);
    }
  }
  return answer;
}

}  // namespace
}  // namespace rowmill
