#define ROWMILL_VNNI
#include "simd/avx2.h"

#include "kernels/all.h"

constexpr rowmill::Kernels rowmill::kAvxVnni = rowmill::all_kernels("avx-vnni");
