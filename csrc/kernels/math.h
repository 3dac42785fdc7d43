// Functions of a vector, and the kinds of arithmetic that the other kernels are templates of.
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

struct Int16 {
  static constexpr bool rounds = true;
  static constexpr bool widens = true;  // a matrix's weights, from int8
  static constexpr int per_word = 2;
  using Sums = I;
  using Right = W;
  static ROWMILL_INLINE Sums zero() { return no_sums(); }
  static ROWMILL_INLINE Right right(const Word* p) { return load_pairs(p); }
  static ROWMILL_INLINE Pair left(const Word* p) { return splat_pair(p); }
  static ROWMILL_INLINE Sums step(Sums sums, Right w, Pair x) { return dot(sums, w, x); }
  static ROWMILL_INLINE F result(Sums sums) { return to_float(sums); }
  static ROWMILL_INLINE void put(Word* p, F a, F b) { store_rounded(p, a, b); }
};

// For a matrix whose weights are stored as int16.
struct Wide : Int16 {
  static constexpr bool widens = false;
};

#if defined(ROWMILL_BYTES)
// For attention's scores. Keys have the layout's offset, and queries are signed.
struct Int8 {
  static constexpr bool rounds = true;
  static constexpr int per_word = 4;
  using Sums = I;
  using Right = Q;
  static ROWMILL_INLINE Sums zero() { return no_sums(); }
  static ROWMILL_INLINE Right right(const Word* p) {
    return load_quads(reinterpret_cast<const char*>(p));
  }
  static ROWMILL_INLINE Quad left(const Word* p) { return splat_quad(p); }
  static ROWMILL_INLINE Sums step(Sums sums, Right w, Quad x) { return dot_quads(sums, w, x); }
  static ROWMILL_INLINE F result(Sums sums) { return to_float(sums); }
};

// For attention's weights times its values, which are signed.
struct Shares : Int8 {
  static ROWMILL_INLINE Sums step(Sums sums, Right w, Quad x) { return dot_shares(sums, w, x); }
};
#endif

struct Float32 {
  static constexpr bool rounds = false;
  static constexpr bool widens = false;
  static constexpr int per_word = 1;
  using Sums = F;
  using Right = F;
  static ROWMILL_INLINE Sums zero() { return splat(0); }
  static ROWMILL_INLINE Right right(const Word* p) {
    return load(reinterpret_cast<const float*>(p));
  }
  static ROWMILL_INLINE F left(const Word* p) { return splat(bits<float>(*p)); }
  static ROWMILL_INLINE Sums step(Sums sums, Right w, F x) { return mul_add(w, x, sums); }
  static ROWMILL_INLINE F result(Sums sums) { return sums; }
  static ROWMILL_INLINE void put(Word* p, F a, F b) {
    store(reinterpret_cast<float*>(p), a);
    store(reinterpret_cast<float*>(p) + kLanes, b);
  }
};

// A tile of sums that lives in registers.
template <class A, int Rows, int Panels>
struct Tile {
  typename A::Sums sums[Rows][Panels];

  ROWMILL_INLINE Tile() {
    ROWMILL_UNROLL for (int row = 0; row < Rows; ++row) {
      ROWMILL_UNROLL for (int panel = 0; panel < Panels; ++panel) sums[row][panel] = A::zero();
    }
  }

  ROWMILL_INLINE void step(const Word* left, size_t stride, const typename A::Right* right) {
    ROWMILL_UNROLL for (int row = 0; row < Rows; ++row) {
      const auto x = A::left(left + row * stride);
      ROWMILL_UNROLL for (int panel = 0; panel < Panels; ++panel) {
        sums[row][panel] = A::step(sums[row][panel], right[panel], x);
      }
    }
  }
};

template <int N>
struct Constant {
  static constexpr int value = N;
};

// Calls `body` with `count`, from 1 to Most, as a type.
template <int Most, class Body>
ROWMILL_INLINE void with_constant(int count, Body body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body(Constant<Most>{});
}

}  // namespace
}  // namespace rowmill
