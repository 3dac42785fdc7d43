// Functions of a vector: powers of two, and the activations.
#pragma once

#include <limits>

namespace rowmill {
namespace {

constexpr float kLog2E = 1.44269504f;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// The polynomials minimise the largest relative error of 2^f on [0, 1], and are 1 at 0.
ROWMILL_INLINE F exp2_of(F x) {  // exact to rounding
  x = in_exponent_range(x);
  const F f = fraction(x);
  F y = mul_add(splat(0.000216129199f), f, splat(0.00124678451f));
  y = mul_add(y, f, splat(0.00967545169f));
  y = mul_add(y, f, splat(0.0554852806f));
  y = mul_add(y, f, splat(0.240229306f));
  y = mul_add(y, f, splat(0.693147044f));
  return times_whole_power(mul_add(y, f, splat(1.0f)), x);
}

ROWMILL_INLINE F rough_exp2_of(F x, float times) {  // within 9e-5
  x = in_exponent_range(x);
  const F f = fraction(x);
  F y = mul_add(splat(0.0770670732f * times), f, splat(0.227644957f * times));
  y = mul_add(y, f, splat(0.695116794f * times));
  return times_whole_power(mul_add(y, f, splat(times)), x);
}

ROWMILL_INLINE F coarse_exp2_of(F x, float times) {  // within 2.1e-3
  x = in_exponent_range(x);
  const F f = fraction(x);
  const F y = mul_add(splat(0.329932f * times), f, splat(0.665960f * times));
  return times_whole_power(mul_add(y, f, splat(times)), x);
}

// x / (1 + 2^exponent)
ROWMILL_INLINE F gated(F x, F exponent) { return div(x, add(splat(1.0f), exp2_of(exponent))); }
ROWMILL_INLINE F silu(F x) { return gated(x, mul(x, splat(-kLog2E))); }
ROWMILL_INLINE F gelu_tanh(F x) {  // (1 + tanh(u)) / 2 is 1 / (1 + exp(-2u))
  constexpr float kSlope = -2 * 0.797884561f * kLog2E;
  return gated(x, mul(x, mul_add(mul(x, x), splat(0.044715f * kSlope), splat(kSlope))));
}

ROWMILL_INLINE F sigmoid(F x) { return gated(splat(1.0f), mul(x, splat(-kLog2E))); }

// max(x, 0) - |x| * Q(|x|), where Q is the normal distribution's tail. The polynomial is log2(Q),
// fitted for the least error in the result, which is under 1e-6. It falls all the way to infinity.
ROWMILL_INLINE F gelu(F x) {
  const F size = magnitude(x);
  F y = mul_add(splat(-0.000491630032f), size, splat(0.00722398995f));
  y = mul_add(y, size, splat(-0.052209663f));
  y = mul_add(y, size, splat(-0.459531637f));
  y = mul_add(y, size, splat(-1.15102278f));
  return sub(max(splat(0), x), mul(size, exp2_of(mul_add(y, size, splat(-1.0f)))));
}

ROWMILL_INLINE F soft_cap(F x, float limit) {  // tanh(u) is 1 - 2 / (1 + exp(2u))
  return sub(splat(limit), gated(splat(2 * limit), mul(x, splat(2 * kLog2E / limit))));
}

// `max` passes on a NaN only as its second argument.
ROWMILL_INLINE F at_most(F x, float limit) {
  return sub(splat(0), max(splat(-limit), sub(splat(0), x)));
}

ROWMILL_INLINE F clamped_swiglu(F gate, F up, float limit) {
  gate = at_most(gate, limit);
  up = add(at_most(max(splat(-limit), up), limit), splat(1.0f));
  return mul(gated(gate, mul(gate, splat(-1.702f * kLog2E))), up);
}

}  // namespace
}  // namespace rowmill
