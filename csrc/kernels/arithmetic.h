// The kinds of multiply-add that the products are templates of, and a tile of their sums.
#pragma once

#include "kernels/math.h"

namespace rowmill {
namespace {

// Each has `per_word` values in a Word. `step` adds to each lane the product of that lane's word of
// the right side and one word of the left.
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
