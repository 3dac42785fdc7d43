#define ROWMILL_VNNI
#include "simd/avx512.h"

#include "kernels/all.h"

constexpr rowmill::Kernels rowmill::kAvx512Vnni = rowmill::all_kernels("avx512-vnni");
