#include "model.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace rowmill {

Model::Model(const Kernels& kernels, int threads, Shape shape)
    : kernels_(kernels),
      shape_(shape),
      pool_(threads),
      multiplier_(kernels, pool_, seconds_.rounding),
      router_(kernels, pool_, seconds_),
      recurrences_(kernels, pool_),
      plain_(kernels.bytes),
      windowed_(kernels.bytes),
      scratch_(threads) {
  for (const LayerCache& layer : shape.caches) {
    if (layer.head_size > kMaxHeadSize) throw std::invalid_argument("the heads are too large");
    if (!attending_for(kernels, layer.format).attend ||
        (layer.format == CacheFormat::int8 && layer.head_size % kRotation)) {
      throw std::invalid_argument("a cache cannot have 8 bits here");
    }
    cache_layers_.push_back(cache(layer.windowed).add_layer(layer));
  }
}

int Model::add_tensor(int width, bool outputs_only) {
  slots_.push_back({width, outputs_only, {}});
  return static_cast<int>(slots_.size()) - 1;
}

void Model::add_embed(Embedding embedding, int out) {
  operations_.push_back([=](const Step&, Batch& batch) { embed(embedding, slots_[out], batch); });
}

void Model::add_linear(Linear linear, int x, int out, bool accumulate) {
  operations_.push_back([=](const Step&, Batch& batch) {
    multiplier_.apply(linear, slots_[x].tensor(), slots_[x].rows(batch).adapter_starts,
                      slots_[out].tensor(), accumulate, seconds_.matmul);
  });
}

void Model::add_attend(Attention attention, const Rope& rope, int layer, int qkv, int out) {
  const LayerCache& own = shape_.caches.at(layer);
  if (own.kv_heads != attention.kv_heads || own.head_size != attention.head_size ||
      own.windowed != (attention.window > 0)) {
    throw std::invalid_argument("a layer does not fit its cache");
  }
  const Cache::Layer place = cache_layers_[layer];
  attention.format = own.format;
  attention.offset = place.offset;
  attention.head_bytes = place.head_bytes;
  attention.pairs = static_cast<int>(rope.frequencies.size());
  attention.rotation = attention.pairs ? ropes_.add(rope) : 0;
  scratch_.reserve(attend_scratch_floats(attention.head_size));
  operations_.push_back([=](const Step& step, Batch& batch) {
    const Tensor from = slots_[qkv].tensor(), to = slots_[out].tensor();
    Attend job{&attention,
               batch.all.tokens.data(),
               cache(attention.window).pages(),
               from.data,
               from.stride,
               to.data,
               to.stride};
    if (!attention.borrowed) store_keys(job, place, step);
    attend(job, slots_[out].rows(batch));
  });
}

void Model::add_normalise(RunNorm norm, int first, const float* scale, int x, int out,
                          bool accumulate) {
  scratch_.reserve(round_up(norm.size, 32));
  operations_.push_back([=](const Step&, Batch& batch) {
    const Timed timed(seconds_.rounding);
    const Tensor from = slots_[x].tensor(), to = slots_[out].tensor();
    pool_.each(slots_[x].rows(batch).count(), kRowsWorthATask, [&](int row, int thread) {
      normalise_runs(kernels_, norm, from.row(row) + first, to.row(row) + first, accumulate,
                     scratch_.of(thread));
      if (scale) scale_row(to.row(row) + first, *scale, norm.width);
    });
  });
}

void Model::add_gate(int gates, int first, int count, int out) {
  operations_.push_back([=](const Step&, Batch& batch) {
    const Timed timed(seconds_.matmul);
    const Slot& x = slots_[out];
    pool_.each(x.rows(batch).count(), kRowsWorthATask, [&](int row, int) {
      const float* by = slots_[gates].tensor().row(row) + first;
      count == 1 ? scale_row(x.tensor().row(row), *by, x.width)
                 : multiply_row(x.tensor().row(row), by, count);
    });
  });
}

void Model::add_route(Experts experts, int x, int out, bool accumulate) {
  operations_.push_back([=](const Step&, Batch& batch) {
    router_.apply(experts, slots_[x].tensor(), slots_[x].rows(batch).count(), slots_[out].tensor(),
                  accumulate);
  });
}

void Model::add_recur(const Recurrence& recurrence, int x, int out) {
  const int index = recurrences_.add(recurrence);
  operations_.push_back([=](const Step&, Batch& batch) {
    const Timed timed(seconds_.recurrence);
    recurrences_.apply(index, batch, slots_[x].tensor(), slots_[out].tensor());
  });
}

void Model::add_outputs(int x, int out) {
  operations_.push_back([=](const Step&, Batch& batch) {
    const Rows& rows = slots_[out].rows(batch);
    for (int row = 0; row < rows.count(); ++row) {
      std::copy_n(slots_[x].tensor().row(rows.tokens[row].row), slots_[x].width,
                  slots_[out].tensor().row(row));
    }
  });
}

void Model::add_tap(int x, int layer) {
  operations_.push_back([=](const Step& step, Batch& batch) {
    pool_states(slots_[x], layer, step, batch);
    batch.stopped = layer == step.depth;
  });
}

void Model::set_head(Linear head, float cap, int x) {
  head_.emplace(std::move(head), cap, shape_.vocabulary, kernels_, pool_, multiplier_, seconds_);
  head_input_ = x;
}

void Model::run(const Step& step, std::vector<Query>& queries) {
  Batch batch(step, shape_.layers, shape_.narrow_from, shape_.adapters, ropes_.floats());
  const int outputs = batch.outputs.count();
  if (queries.size() != batch.queries.size()) throw std::invalid_argument("an output has no query");
  if (outputs > 0 && !head_) throw std::invalid_argument("an encoder has no logits");
  plain_.reach(batch.plain.last_page);
  windowed_.reach(batch.windowed.last_page);
  {
    const Timed timed(seconds_.caching);
    plain_.populate(batch.plain.last_page, pool_);
    windowed_.populate(batch.windowed.last_page, pool_);
  }
  recurrences_.reach(batch);
  fill_rotations(batch);
  for (Slot& slot : slots_) {
    slot.memory.reserve<float>(slot.rows(batch).count() * stride_for(slot.width));
  }
  for (size_t at = 0; at < operations_.size() && !batch.stopped; ++at) operations_[at](step, batch);
  for (int row = 0; !batch.narrows && row < outputs; ++row) {  // each row moves up, or stays
    const Tensor x = slots_[head_input_].tensor();
    std::memmove(x.row(row), x.row(batch.outputs.tokens[row].row), shape_.hidden * sizeof(float));
  }
  if (outputs > 0) head_->answer(batch, slots_[head_input_].tensor(), queries);
}

void Model::fill_rotations(Batch& batch) {
  const Timed timed(seconds_.embedding);
  const size_t floats = ropes_.floats();
  pool_.each(floats ? batch.all.count() : 0, kTokensWorthATask, [&](int row, int) {
    ropes_.fill(batch.all.tokens[row].position, batch.chunk_of(row).long_rope,
                &batch.rotations[row * floats]);
  });
}

void Model::embed(const Embedding& embedding, const Slot& out, const Batch& batch) {
  const Timed timed(seconds_.embedding);
  for (const Token& token : batch.all.tokens) {
    const int id = batch.ids[token.row];
    if (id < 0 || id >= shape_.vocabulary ||
        (embedding.positions && token.position >= embedding.position_count)) {
      throw std::out_of_range("a token or a position has no embedding");
    }
  }
  pool_.each(batch.all.count(), kTokensWorthATask, [&](int row, int) {
    const int position = batch.all.tokens[row].position;
    float* x = out.tensor().row(row);
    unpack_weights(kernels_, embedding.tokens, batch.ids[row], x);
    for (int at = 0; embedding.positions && at < out.width; ++at) {
      x[at] += embedding.positions[static_cast<size_t>(position) * out.width + at];
    }
  });
}

void Model::store_keys(const Attend& job, const Cache::Layer& layer, const Step& step) {
  const Timed timed(seconds_.caching);
  const auto store = attending_for(kernels_, job.attention->format).store;
  pool_.each(static_cast<int>(step.tokens.size()), kTokensWorthATask,
             [&](int token, int) { store(job, token); });
  const bool windowed = job.attention->window > 0;
  const Paging& paging = step.paging(windowed);
  pool_.each(static_cast<int>(paging.copy_to.size()), kLanes, [&](int copy, int) {
    cache(windowed).copy_slot(layer, paging.copy_from[copy], paging.copy_to[copy]);
  });
}

void Model::attend(Attend job, const Rows& rows) {
  const Timed timed(seconds_.attention);
  const Attention& attention = *job.attention;
  job.tokens = rows.tokens.data();
  const int heads = attention.kv_heads, queries = rows.count() * (attention.heads / heads);
  if (queries == 0) return;
  // Large chunks read the cache fewer times; several for each thread even out their lengths.
  const int threads = pool_.threads();
  const int to_balance = std::min(divide_up(4 * threads, heads), queries / 16);
  const int to_employ = std::min(divide_up(threads, heads), queries);
  const int chunks = std::max({divide_up(queries, kChunkRows), to_balance, to_employ});
  pool_.run(heads * chunks, [&](int task, int thread) {
    const Part part = part_of(queries, chunks - 1 - task % chunks, chunks);  // the longest first
    attending_for(kernels_, attention.format)
        .attend(job, task / chunks, part.first, part.count, scratch_.of(thread));
  });
}

// Tokens are added one by one, so a sum does not depend on where chunks end.
void Model::pool_states(const Slot& x, int layer, const Step& step, const Batch& batch) {
  pool_.each(static_cast<int>(step.spans.size()), kTokensWorthATask, [&](int index, int) {
    const Span& span = step.spans[index];
    for (size_t at = 0; at < span.layers.size(); ++at) {
      if (span.layers[at] != layer) continue;
      double* const sums = span.sums + at * x.width;
      const float* state = nullptr;
      for (int token = span.start; token < span.stop; ++token) {
        state = x.tensor().row(batch.row_of[token]);
        for (int column = 0; column < x.width; ++column) sums[column] += state[column];
      }
      std::copy_n(state, x.width, span.last + at * x.width);
    }
  });
}

}  // namespace rowmill
