#define ROWMILL_DOT
#include "simd/neon.h"

#include "kernels/all.h"

constexpr rowmill::Kernels rowmill::kNeonDot = rowmill::all_kernels("neon-dot");
