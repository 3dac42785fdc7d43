#include "simd/portable.h"

#include "kernels/all.h"

constexpr rowmill::Kernels rowmill::kPortable = rowmill::all_kernels("portable");
