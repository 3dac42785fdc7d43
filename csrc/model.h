// A network as a list of operations, which runs a whole step in one call.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "cache.h"
#include "experts.h"
#include "head.h"
#include "linear.h"
#include "recurrence.h"
#include "rope.h"
#include "rowwise.h"

namespace rowmill {

struct Shape {
  int layers, narrow_from, hidden, vocabulary, adapters;
  std::vector<LayerCache> caches;
};

struct Embedding {
  Matrix tokens;           // packed as an output head is, so that a tied pair is stored once
  const float* positions;  // [position_count][width], or null
  int position_count;
};

// Tensors are numbered. The weights belong to the caller, and must outlive the model.
class Model {
 public:
  Model(const Kernels& kernels, int threads, Shape shape);

  int add_tensor(int width, bool outputs_only);
  void add_embed(Embedding embedding, int out);
  void add_linear(Linear linear, int x, int out, bool accumulate);
  void add_attend(Attention attention, const Rope& rope, int layer, int qkv, int out);
  // Over the columns from `first`. `scale` may be null.
  void add_normalise(RunNorm norm, int first, const float* scale, int x, int out, bool accumulate);
  void add_gate(int gates, int first, int count, int out);
  void add_route(Experts experts, int x, int out, bool accumulate);
  void add_recur(const Recurrence& recurrence, int x, int out);
  void add_outputs(int x, int out);
  void add_tap(int x, int layer);
  void set_head(Linear head, float cap, int x);  // an encoder has none; a cap of 0 is none

  void run(const Step& step, std::vector<Query>& queries);

  // Pages that are read or written whole have the layers without a window first.
  size_t page_bytes() const { return plain_.page_bytes() + windowed_.page_bytes(); }
  Cache& cache(bool windowed) { return windowed ? windowed_ : plain_; }
  size_t state_bytes() const { return recurrences_.state_bytes(); }
  const Shape& shape() const { return shape_; }
  const Sharing& sharing() const { return pool_.sharing(); }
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

  void fill_rotations(Batch& batch);
  void embed(const Embedding& embedding, const Slot& out, const Batch& batch);
  void store_keys(const Attend& job, const Cache::Layer& layer, const Step& step);
  void attend(Attend job, const Rows& rows);
  void pool_states(const Slot& x, int layer, const Step& step, const Batch& batch);

  const Kernels& kernels_;
  Shape shape_;
  Seconds seconds_;
  Pool pool_;
  Multiplier multiplier_;
  Router router_;
  Recurrences recurrences_;
  Ropes ropes_;
  Cache plain_, windowed_;
  std::vector<Cache::Layer> cache_layers_;  // for each of the shape's caches
  std::vector<Slot> slots_;
  std::vector<std::function<void(const Step&, Batch&)>> operations_;
  std::optional<Head> head_;
  int head_input_ = 0;
  Scratch scratch_;
};

}  // namespace rowmill
