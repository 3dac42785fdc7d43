// Every kernel, for the instruction set whose header was included before this one.
#pragma once

#include "kernels/attention.h"
#include "kernels/limits.h"
#include "kernels/matmul.h"
#include "kernels/sampler.h"
#include "kernels/scan.h"

namespace rowmill {
namespace {

template <class A>
constexpr Arithmetic kArithmetic = {prepare<A>, multiply<A>, store_token<A>, attend<A>, spin<A>};

// The table must be a constant: code that filled it in would run on every processor, at import.
constexpr Kernels all_kernels(const char* name) {
  return {name,
          kArithmetic<Int16>,
          kArithmetic<Float32>,
          {largest, find, exponentiate, total, threshold},
          normalise,
          silu_row,
          soft_cap_row,
          scan,
          read};
}

}  // namespace
}  // namespace rowmill
