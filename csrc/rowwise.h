// Work on one row that is too slight to need a kernel for each instruction set.
#pragma once

#include "kernels.h"

namespace rowmill {

// A norm over each run of `size` values, in `width` columns.
struct RunNorm {
  Norm norm;
  int size, width;
};

// out = norm(x), or out + norm(x). `out` may be x. `scratch` holds one run, padded to 32.
void normalise_runs(const Kernels& kernels, const RunNorm& norm, const float* x, float* out,
                    bool accumulate, float* scratch);

inline void multiply_row(float* x, const float* by, int count) {
  for (int at = 0; at < count; ++at) x[at] *= by[at];
}

inline void scale_row(float* x, float by, int count) {
  for (int at = 0; at < count; ++at) x[at] *= by;
}

}  // namespace rowmill
