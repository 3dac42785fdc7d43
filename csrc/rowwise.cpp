#include "rowwise.h"

#include <algorithm>

namespace rowmill {

void normalise_runs(const Kernels& kernels, const RunNorm& norm, const float* x, float* out,
                    bool accumulate, float* scratch) {
  const int size = norm.size;
  const bool direct = !accumulate && size % 32 == 0;  // the kernel would write no padding
  for (int first = 0; first < norm.width; first += size, out += size) {
    kernels.normalise(x + first, size, norm.norm, direct ? out : scratch);
    if (accumulate) {
      for (int at = 0; at < size; ++at) out[at] += scratch[at];
    } else if (!direct) {
      std::copy_n(scratch, size, out);
    }
  }
}

}  // namespace rowmill
