#include "model.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>

namespace rowmill {
namespace {

constexpr int kTokensWorthATask = 4;
constexpr int kLogitRows = 64;  // at a time: 39 MB for a vocabulary of 150,000

// An embedding is packed as an output head is, so that a tied pair is stored once.
void unpack_column(const Matrix& matrix, bool int8, int column, float* out) {
  const char* group = matrix.blocks + column / kColumns * matrix.block_bytes;
  const int lane = column % kColumns;
  if (!int8) {
    const float* weights = reinterpret_cast<const float*>(group) + lane;
    for (int at = 0; at < matrix.inputs; ++at) out[at] = weights[at * kColumns];
    return;
  }
  for (int first = 0; first < matrix.inputs; first += matrix.group) {
    const float scale = reinterpret_cast<const float*>(group)[lane];
    const auto* weights = reinterpret_cast<const int8_t*>(group + kColumns * sizeof(float));
    for (int at = 0; at < std::min(matrix.group, matrix.inputs - first); ++at) {
      out[first + at] = scale * weights[(at / 2 * kColumns + lane) * 2 + at % 2];
    }
    group += kColumns * (sizeof(float) + matrix.group);
  }
  for (int at = 0; matrix.balance && at < matrix.inputs; ++at) out[at] *= matrix.balance[at];
  for (int at = 0; matrix.centre && at < matrix.inputs; ++at) out[at] += matrix.centre[at];
}

void fill_rotation(const std::vector<float>& frequencies, int position, float* out) {
  for (size_t pair = 0; pair < frequencies.size(); ++pair) {
    const float angle = static_cast<float>(position) * frequencies[pair];
    out[pair] = std::cos(angle);
    out[frequencies.size() + pair] = std::sin(angle);
  }
}

}  // namespace

Model::Model(const Kernels& kernels, bool int8, int threads, Shape shape)
    : kernels_(kernels),
      arithmetic_(int8 ? kernels.int8 : kernels.float32),
      int8_(int8),
      shape_(shape),
      pool_(threads),
      multiplier_(arithmetic_, pool_, seconds_.rounding),
      cache_(shape.layers, shape.kv_heads, shape.head_size, int8 ? 2 : 1),
      scratch_(threads) {
  if (shape.head_size > kMaxHeadSize) throw std::invalid_argument("the heads are too large");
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

void Model::add_attend(Attention attention, int layer, int qkv, int out) {
  attention.offset = layer * cache_.layer_bytes();
  attention.head_bytes = cache_.head_bytes();
  operations_.push_back([=](const Step& step, Batch& batch) {
    const Tensor from = slots_[qkv].tensor(), to = slots_[out].tensor();
    Attend job{&attention, batch.all.tokens.data(), cache_.pages(), from.data, from.stride, to.data,
               to.stride};
    store_keys(job, layer, step);
    attend(job, slots_[out].rows(batch));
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

void Model::set_head(Linear head, int x) {
  for (Buffer& scratch : scratch_) {
    scratch.reserve<float>(
        std::max({attend_scratch_floats(shape_.head_size),
                  sampling_scratch_floats(shape_.vocabulary), 2 * stride_for(head.matrix.inputs)}));
  }
  head_ = std::move(head);
  head_input_ = x;
}

void Model::run(const Step& step, std::vector<Query>& queries) {
  Batch batch(step, shape_.layers, shape_.adapters, 2 * static_cast<int>(frequencies_.size()));
  const int outputs = batch.outputs.count();
  if (queries.size() != batch.queries.size()) throw std::invalid_argument("an output has no query");
  cache_.reach(batch.last_page);
  for (Slot& slot : slots_) {
    slot.memory.reserve<float>(slot.rows(batch).count() * stride_for(slot.width));
  }
  for (size_t at = 0; at < operations_.size() && !batch.stopped; ++at) operations_[at](step, batch);
  for (int row = 0; !batch.narrows && row < outputs; ++row) {  // each row moves up, or stays
    const Tensor x = slots_[head_input_].tensor();
    std::memmove(x.row(row), x.row(batch.outputs.tokens[row].row), width() * sizeof(float));
  }
  for (int first = 0, left = divide_up(outputs, kLogitRows); left > 0; --left) {
    const int rows = (outputs - first) / left;
    answer(batch, first, rows, queries);
    first += rows;
  }
}

void Model::embed(const Embedding& embedding, const Slot& out, Batch& batch) {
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
    unpack_column(embedding.tokens, int8_, batch.ids[row], x);
    for (int at = 0; embedding.positions && at < out.width; ++at) {
      x[at] += embedding.positions[static_cast<size_t>(position) * out.width + at];
    }
    fill_rotation(frequencies_, position, batch.rotations.data() + 2 * frequencies_.size() * row);
  });
}

void Model::store_keys(const Attend& job, int layer, const Step& step) {
  const Timed timed(seconds_.caching);
  pool_.each(static_cast<int>(step.tokens.size()), kTokensWorthATask,
             [&](int token, int) { arithmetic_.store(job, token); });
  pool_.each(static_cast<int>(step.copy_to.size()), kLanes, [&](int copy, int) {
    cache_.copy_slot(layer, step.copy_from[copy], step.copy_to[copy]);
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
    arithmetic_.attend(job, task / chunks, part.first, part.count, scratch_[thread].as<float>());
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

// Adds to each probed logit what rounding took from its row of the head.
void Model::refine(Query& query, const float* x, float* scratch) const {
  const int size = head_.matrix.inputs;
  float* const rounded = scratch + round_up(size, 32);
  kernels_.normalise(x, size, head_.norm, scratch);
  for (size_t index = 0; index < query.probed.size(); ++index) {
    unpack_column(head_.matrix, int8_, query.probed[index], rounded);
    float missing = 0;
    for (int at = 0; at < size; ++at)
      missing += scratch[at] * (query.exact_rows[index][at] - rounded[at]);
    query.logits[index] += missing;
  }
}

void Model::answer(const Batch& batch, int first, int rows, std::vector<Query>& queries) {
  const auto query_of = [&](int row) -> Query& { return queries[batch.queries[first + row]]; };
  bool whole = false;  // otherwise only the blocks of the probed tokens are computed
  Ints blocks;
  for (int row = 0; row < rows; ++row) {
    whole |= query_of(row).probed.empty() || query_of(row).normalised;
    for (const int token : query_of(row).probed) blocks.push_back(token / kColumns);
  }
  std::sort(blocks.begin(), blocks.end());
  blocks.erase(std::unique(blocks.begin(), blocks.end()), blocks.end());

  const size_t stride =
      stride_for(whole ? shape_.vocabulary : static_cast<int>(blocks.size()) * kColumns);
  const Tensor logits{logits_.reserve<float>(rows * stride), stride};
  const Tensor x = slots_[head_input_].tensor();
  Ints starts = batch.outputs.adapter_starts;
  for (int& start : starts) start = std::clamp(start - first, 0, rows);
  multiplier_.apply(head_, {x.row(first), x.stride}, starts, logits, false, seconds_.head,
                    whole ? nullptr : &blocks);

  const Timed timed(seconds_.sampling);
  pool_.run(rows, [&](int row, int thread) {
    Query& query = query_of(row);
    if (query.probed.empty()) {
      draw(kernels_.sampler, logits.row(row), shape_.vocabulary, query,
           scratch_[thread].as<float>());
    }
    for (size_t at = 0; at < query.probed.size(); ++at) {
      const int token = query.probed[at];
      const auto block = std::lower_bound(blocks.begin(), blocks.end(), token / kColumns);
      const size_t column = whole ? token : (block - blocks.begin()) * kColumns + token % kColumns;
      query.logits[at] = logits.row(row)[column];
    }
    if (!query.exact_rows.empty()) refine(query, x.row(first + row), scratch_[thread].as<float>());
    if (query.normalised) to_logprobs(kernels_.sampler, logits.row(row), shape_.vocabulary, query);
  });
}

}  // namespace rowmill
