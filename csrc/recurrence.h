// Recurrent layers, and the states that they carry from one of a sequence's chunks to the next.
#pragma once

#include <vector>

#include "linear.h"
#include "rowwise.h"

namespace rowmill {

struct Convolution {
  const float* kernel;  // [channels][taps]
  const float* bias;    // or null
  int channels, taps;
};

// As in backends/weights.py. Mamba-2's groups and state size are `key_heads` and `key_size`.
struct Recurrence {
  enum class Kind { short_convolution, mamba2, delta_rule };

  Kind kind;
  Convolution convolution;
  int heads, head_size, key_heads, key_size;
  const float *dt_bias, *a_log, *skip;
  Norm norm;
};

// A state has for each layer float history[taps - 1][channels], padded to whole vectors, and then
// float memory[heads][strips][key_size][kStrip].
class Recurrences {
 public:
  Recurrences(const Kernels& kernels, Pool& pool)
      : kernels_(kernels), pool_(pool), scratch_(pool.threads()) {}

  int add(const Recurrence& recurrence);  // returns its index
  size_t state_bytes() const { return state_floats_ * sizeof(float); }
  void reach(const Batch& batch);  // takes memory for the batch's states
  void apply(int index, const Batch& batch, Tensor x, Tensor out);  // may overwrite x

 private:
  struct Layer : Recurrence {
    size_t history, memory;          // offsets in a state
    std::vector<float> tap_weights;  // [taps][channels]
    std::vector<float> ones;         // a gain that leaves a norm bare
    // Columns of the input: where the convolution's channels, z and dt start.
    int mixed, gates, steps;
    // Columns of the convolution's result, which each head's decay and rate follow.
    int queries, keys, values;
  };

  float* state(int index) const { return states_[index].as<float>(); }
  void convolve(const Layer& layer, const Chunk& chunk, int row, Tensor x, float* out) const;
  void keep_history(const Layer& layer, const Chunk& chunk, Tensor x) const;
  void prepare_scan(const Layer& layer, const float* x, float* mixed, float* scratch) const;
  void scan(const Layer& layer, const Chunk& chunk, int head, Tensor mixed, Tensor out) const;
  void finish(const Layer& layer, const float* x, float* y, float* scratch) const;

  const Kernels& kernels_;
  Pool& pool_;
  std::vector<Layer> layers_;
  size_t state_floats_ = 0;
  std::vector<Buffer> states_;
  Scratch scratch_;
  Buffer mixed_;
};

}  // namespace rowmill
