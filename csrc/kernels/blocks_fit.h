// The search for a span's scale and minimum, when weights are quantised to blocks.
//
// A trial lays a grid over the weights and rounds them to it. Least squares then gives the scale
// and minimum that suit those codes, and the trial with the least error wins. Nothing is fused, so
// every instruction set finds the same.
#pragma once

#include "blocks.h"

namespace rowmill {
namespace {

class SpanSearch {
 public:
  SpanSearch(const Layout& layout, const float* weights)
      : count_(layout.span),
        affine_(layout.minimum),
        lowest_(affine_ ? 0.0f : -static_cast<float>(1 << (layout.bits - 1))),
        highest_(lowest_ + static_cast<float>((1 << layout.bits) - 1)) {
    F squares = splat(0), sum = splat(0);
    for (int at = 0; at < count_; ++at) {
      x_[at] = load(weights + at * kLanes);
      squares = add(squares, mul(x_[at], x_[at]));
    }
    const F typical = add(mul(squares, splat(1.0f / static_cast<float>(count_))), splat(kTiny));
    for (int at = 0; at < count_; ++at) {  // a large weight's error counts for more
      stress_[at] = add(splat(1), mul(splat(kStress), div(mul(x_[at], x_[at]), typical)));
      total_ = add(total_, stress_[at]);
      sum = add(sum, mul(stress_[at], x_[at]));
    }
    if (affine_) mean_ = div(sum, total_);
    for (int at = 0; at < count_; ++at) x_[at] = sub(x_[at], mean_);
  }

  void run(float* scales, float* minimums) {
    F low = x_[0], high = x_[0];
    for (int at = 1; at < count_; ++at) low = least(low, x_[at]), high = max(high, x_[at]);
    if (affine_) {
      const F step = div(sub(high, low), splat(highest_));
      for (const float below : kInsets) {
        for (const float above : kInsets) {
          const F scale = mul(step, splat((highest_ - below - above) / highest_));
          attempt(scale, add(low, mul(step, splat(below))));
        }
      }
    } else {  // the largest weight goes to the negative end, which reaches further
      const F extreme = chosen(high, magnitude(low), high, low);
      for (int trial = -8; trial < 4; ++trial) {
        attempt(div(extreme, splat(lowest_ - 0.25f * static_cast<float>(trial))), splat(0));
      }
    }
    for (int round = 0; round < 2; ++round) attempt(scale_, minimum_);
    store(scales, scale_);
    store(minimums, add(minimum_, mean_));
  }

 private:
  static constexpr float kTiny = 1e-30f, kStress = 0.25f;
  static constexpr float kInsets[] = {-0.3f, 0, 0.3f, 0.6f};  // of the grid's ends, in steps

  static F chosen(F key, F threshold, F if_reached, F otherwise) {
    return add(if_at_least(key, threshold, if_reached),
               sub(otherwise, if_at_least(key, threshold, otherwise)));
  }

  void attempt(F scale, F minimum) {
    const F drops_fractions = splat(12582912.0f);  // 1.5 * 2^23
    const F by = div(splat(1), chosen(magnitude(scale), splat(kTiny), scale, splat(1)));
    F codes = splat(0), squares = splat(0), products = splat(0);
    for (int at = 0; at < count_; ++at) {
      const F place = least(max(mul(sub(x_[at], minimum), by), splat(lowest_)), splat(highest_));
      const F code = sub(add(place, drops_fractions), drops_fractions);
      const F stressed = mul(code, stress_[at]);
      codes = add(codes, stressed);
      squares = add(squares, mul(stressed, code));
      products = add(products, mul(stressed, x_[at]));
    }
    const F mean_code = affine_ ? div(codes, total_) : splat(0);
    scale = div(products, max(sub(squares, mul(codes, mean_code)), splat(0.5f)));
    const F explained = mul(scale, products);  // the error is a constant, less this
    scale_ = chosen(explained, best_, scale, scale_);
    minimum_ = chosen(explained, best_, sub(splat(0), mul(scale, mean_code)), minimum_);
    best_ = max(explained, best_);
  }

  const int count_;
  const bool affine_;
  const float lowest_, highest_;  // codes
  F x_[kUnit], stress_[kUnit];    // the weights less their mean, and how much each one counts
  F total_ = splat(0), mean_ = splat(0);
  F best_ = splat(0), scale_ = splat(0), minimum_ = splat(0);
};

void fit_span(const Layout& layout, const float* weights, float* scales, float* minimums) {
  SpanSearch(layout, weights).run(scales, minimums);
}

}  // namespace
}  // namespace rowmill
