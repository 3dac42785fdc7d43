#include "simd/neon.h"

#include "kernels/all.h"

constexpr rowmill::Kernels rowmill::kNeon = rowmill::all_kernels("neon");
