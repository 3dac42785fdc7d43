#include "simd/avx2.h"

#include "kernels/all.h"

constexpr rowmill::Kernels rowmill::kAvx2 = rowmill::all_kernels("avx2");
