// Every kernel, for the instruction set whose header was included before this one.
#pragma once

#include "kernels/attention.h"
#include "kernels/blocks.h"
#include "kernels/blocks_fit.h"
#include "kernels/bytes.h"
#include "kernels/limits.h"
#include "kernels/matmul.h"
#include "kernels/remainders.h"
#include "kernels/sampler.h"
#include "kernels/scan.h"

namespace rowmill {
namespace {

template <class A>
constexpr Products kProducts = {prepare<A>, multiply<A>, unpack<A>, spin<A>, nullptr};

template <class A>
constexpr Attending kAttending = {store_token<A>, attend<A>};

#if defined(ROWMILL_BYTES)
constexpr Products kByteProducts = {prepare_bytes, multiply_bytes, unpack_bytes, spin_bytes,
                                    sharpen};
constexpr Attending kByteAttending = kAttending<Int8Cache>;
#else
constexpr ByteLayout kByteLayout = {};
constexpr Products kByteProducts = {};
constexpr Attending kByteAttending = {};
#endif

// The table must be a constant: code that filled it in would run on every processor, at import.
constexpr Kernels all_kernels(const char* name) {
  return {name,
          {kProducts<Float32>, kProducts<Int16>, kProducts<Wide>, kByteProducts, kBlockProducts},
          kByteLayout,
          {kAttending<Float32Cache>, kAttending<Int16Cache>, kByteAttending},
          fit_span,
          {largest, find, exponentiate, total, threshold},
          normalise,
          silu_row,
          soft_cap_row,
          scan,
          read};
}

}  // namespace
}  // namespace rowmill
