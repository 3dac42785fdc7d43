#include "simd/neon.h"

#include "kernels/all.h"

const rowmill::Kernels rowmill::kNeon = rowmill::all_kernels("neon");
