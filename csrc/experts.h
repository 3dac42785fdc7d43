// Routed experts. A step's rows are grouped by expert, and each group is one matrix product.
#pragma once

#include <vector>

#include "linear.h"

namespace rowmill {

struct Expert {
  Matrix up, down;
};

// As in backends/weights.py.
struct Experts {
  Linear router;  // in float32 at any precision, since a near tie decides a whole expert
  Norm norm;
  std::vector<Expert> experts;
  int active;
  bool renormalised;
  const float* scales;  // [experts], or null
};

class Router {
 public:
  Router(const Kernels& kernels, Pool& pool, Seconds& seconds)
      : kernels_(kernels),
        pool_(pool),
        seconds_(seconds),
        exact_(kernels, pool, seconds.routing),
        scratch_(pool.threads()) {}

  // `out` may be x.
  void apply(const Experts& layer, Tensor x, int rows, Tensor out, bool accumulate);

 private:
  // One of a row's active experts.
  struct Pick {
    int expert;
    float share;
    int place;  // among all the step's picks, which are sorted by expert and then by row
  };

  // Up to kChunkRows places that have the same expert.
  struct Group {
    const Expert* expert;
    int first, count;
  };

  // Neighbouring groups that are computed together.
  struct Wave {
    const Group* groups;
    int group_count;
    int first, count;  // places
  };

  static void choose(const Experts& layer, const float* logits, Pick* picks);
  void sort_picks(const Experts& layer);
  void multiply(const Wave& wave, Matrix Expert::* which, Tensor x, const int32_t* rows,
                Tensor out);
  void add_results(const Wave& wave, Tensor results, int active, int width, Tensor out);

  const Kernels& kernels_;
  Pool& pool_;
  Seconds& seconds_;
  Multiplier exact_;
  Scratch scratch_;
  std::vector<Pick> picks_;  // [rows][active], by rising expert
  Ints row_at_;              // for each place
  std::vector<Group> groups_;
  OperandBuffer inputs_;
  Buffer logits_, normed_, inner_, results_;
};

}  // namespace rowmill
