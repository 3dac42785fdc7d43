// A network as a list of operations, which runs a whole step in one call.
#pragma once

#include <functional>
#include <vector>

#include "cache.h"
#include "linear.h"
#include "sampling.h"

namespace rowmill {

struct Shape {
  int layers, kv_heads, head_size, vocabulary, adapters;
};

struct Embedding {
  Matrix tokens;
  const float* positions;  // [position_count][width], or null
  int position_count;
};

// Tensors are numbered. The weights belong to the caller, and must outlive the model.
class Model {
 public:
  Model(const Kernels& kernels, bool int8, int threads, Shape shape);

  int add_tensor(int width, bool outputs_only);
  void add_embed(Embedding embedding, int out);
  void add_linear(Linear linear, int x, int out, bool accumulate);
  void add_attend(Attention attention, int layer, int qkv, int out);
  void add_outputs(int x, int out);
  void add_tap(int x, int layer);
  void set_rope(std::vector<float> frequencies) { frequencies_ = std::move(frequencies); }
  void set_head(Linear head, int x);

  void run(const Step& step, std::vector<Query>& queries);

  Cache& cache() { return cache_; }
  int width() const { return slots_[head_input_].width; }
  const Shape& shape() const { return shape_; }
  const Seconds& seconds() const { return seconds_; }

 private:
  struct Slot {
    int width;
    bool outputs_only;
    Buffer memory;

    Tensor tensor() const { return {memory.as<float>(), stride_for(width)}; }
    const Rows& rows(const Batch& batch) const {
      return outputs_only && batch.narrows ? batch.outputs : batch.all;
    }
  };

  void embed(const Embedding& embedding, const Slot& out, Batch& batch);
  void store_keys(const Attend& job, int layer, const Step& step);
  void attend(Attend job, const Rows& rows);
  void pool_states(const Slot& x, int layer, const Step& step, const Batch& batch);
  void refine(Query& query, const float* x, float* scratch) const;
  void answer(const Batch& batch, int first, int rows, std::vector<Query>& queries);

  const Kernels& kernels_;
  const Arithmetic& arithmetic_;
  bool int8_;
  Shape shape_;
  Seconds seconds_;
  Pool pool_;
  Multiplier multiplier_;
  Cache cache_;
  std::vector<Slot> slots_;
  std::vector<std::function<void(const Step&, Batch&)>> operations_;
  std::vector<float> frequencies_;
  Linear head_{};
  int head_input_ = 0;
  Buffer logits_;
  std::vector<Buffer> scratch_;  // for each thread
};

}  // namespace rowmill
