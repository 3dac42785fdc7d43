#include "simd/avx512.h"

#include "kernels/all.h"

constexpr rowmill::Kernels rowmill::kAvx512 = rowmill::all_kernels("avx512");
