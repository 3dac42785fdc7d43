#include "simd/portable.h"

#include "kernels/all.h"

const rowmill::Kernels rowmill::kPortable = rowmill::all_kernels("portable");
