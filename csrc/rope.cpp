#include "rope.h"

#include <cmath>

namespace rowmill {

int Ropes::add(const Rope& rope) {
  int start = 0;
  for (const Rope& known : ropes_) {
    if (known.frequencies == rope.frequencies && known.long_frequencies == rope.long_frequencies &&
        known.gain == rope.gain) {
      return start;
    }
    start += 2 * static_cast<int>(known.frequencies.size());
  }
  ropes_.push_back(rope);
  floats_ += 2 * static_cast<int>(rope.frequencies.size());
  return start;
}

void Ropes::fill(int position, bool is_long, float* out) const {
  for (const Rope& rope : ropes_) {
    const std::vector<float>& frequencies = is_long ? rope.long_frequencies : rope.frequencies;
    const size_t pairs = frequencies.size();
    for (size_t pair = 0; pair < pairs; ++pair) {
      const float angle = static_cast<float>(position) * frequencies[pair];
      out[pair] = std::cos(angle) * rope.gain;
      out[pairs + pair] = std::sin(angle) * rope.gain;
    }
    out += 2 * pairs;
  }
}

}  // namespace rowmill
