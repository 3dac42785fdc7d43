#define ROWMILL_DOT
#define ROWMILL_I8MM
#include "simd/neon.h"

#include "kernels/all.h"

constexpr rowmill::Kernels rowmill::kNeonI8mm = rowmill::all_kernels("neon-i8mm");
