#include "recurrence.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>

namespace rowmill {
namespace {

using Kind = Recurrence::Kind;

constexpr float kDeltaRuleEps = 1e-6f;  // as in backends/weights.py
constexpr float kLeastDecay = 1e-20f;   // a smaller one is 0, since subnormal floats are slow

float softplus(float x) { return std::max(x, 0.0f) + std::log1p(std::exp(-std::abs(x))); }

// Past the channels, and past what `silu` writes beyond them.
int decays_column(const Recurrence& layer) { return round_up(layer.convolution.channels, kLanes); }

}  // namespace

int Recurrences::add(const Recurrence& recurrence) {
  Layer& layer = layers_.emplace_back();
  static_cast<Recurrence&>(layer) = recurrence;
  const int channels = layer.convolution.channels, taps = layer.convolution.taps;
  const int width = layer.heads * layer.head_size, keys = layer.key_heads * layer.key_size;
  layer.history = state_floats_;
  layer.memory = layer.history + round_up((taps - 1) * channels, kLanes);
  state_floats_ = layer.memory + static_cast<size_t>(layer.heads) * layer.key_size *
                                     round_up(layer.head_size, kStrip);
  for (int tap = 0; tap < taps; ++tap) {
    for (int channel = 0; channel < channels; ++channel) {
      layer.tap_weights.push_back(layer.convolution.kernel[channel * taps + tap]);
    }
  }
  layer.ones.assign(round_up(std::max(width, layer.key_size), 32), 1.0f);
  if (layer.kind == Kind::short_convolution) {  // b, c, x
    layer.gates = channels, layer.mixed = 2 * channels;
  } else if (layer.kind == Kind::mamba2) {  // z, (x, b, c), dt
    layer.gates = 0, layer.mixed = width, layer.steps = width + channels;
    layer.values = 0, layer.keys = width, layer.queries = width + keys;
  } else {  // (q, k, v), z, b, dt
    layer.mixed = 0, layer.gates = channels, layer.steps = channels + width + layer.heads;
    layer.queries = 0, layer.keys = keys, layer.values = 2 * keys;
  }
  scratch_.reserve(layer.ones.size());
  return static_cast<int>(layers_.size()) - 1;
}

void Recurrences::reach(const Batch& batch) {
  if (layers_.empty()) return;
  for (const Chunk& chunk : batch.chunks) {
    if (!chunk.after) throw std::invalid_argument("the step names no states");
    for (const int index : {chunk.before.value_or(*chunk.after), *chunk.after}) {
      if (static_cast<size_t>(index) >= states_.size()) states_.resize(index + 1);
      states_[index].reserve<float>(std::max<size_t>(state_floats_, 1));
    }
  }
}

void Recurrences::apply(int index, const Batch& batch, Tensor x, Tensor out) {
  const Layer& layer = layers_[index];
  const int rows = batch.all.count(), channels = layer.convolution.channels;
  const int chunks = static_cast<int>(batch.chunks.size());
  const auto each_row = [&](auto body) {
    pool_.each(rows, kTokensWorthATask,
               [&](int row, int thread) { body(row, scratch_.of(thread)); });
  };
  const auto keep_histories = [&] {
    pool_.run(chunks, [&](int chunk, int) { keep_history(layer, batch.chunks[chunk], x); });
  };
  if (layer.kind == Kind::short_convolution) {
    each_row(
        [&](int row, float*) { multiply_row(x.row(row) + layer.mixed, x.row(row), channels); });
    each_row([&](int row, float*) {
      convolve(layer, batch.chunk_of(row), row, x, out.row(row));
      multiply_row(out.row(row), x.row(row) + layer.gates, channels);
    });
    keep_histories();
    return;
  }
  const Tensor mixed = tensor_in(mixed_, rows, decays_column(layer) + 2 * layer.heads);
  each_row([&](int row, float* scratch) {
    convolve(layer, batch.chunk_of(row), row, x, mixed.row(row));
    prepare_scan(layer, x.row(row), mixed.row(row), scratch);
  });
  keep_histories();
  pool_.run(chunks * layer.heads, [&](int task, int) {
    scan(layer, batch.chunks[task % chunks], task / chunks, mixed, out);
  });
  each_row([&](int row, float* scratch) { finish(layer, x.row(row), out.row(row), scratch); });
}

void Recurrences::convolve(const Layer& layer, const Chunk& chunk, int row, Tensor x,
                           float* out) const {
  const int channels = layer.convolution.channels, taps = layer.convolution.taps;
  if (layer.convolution.bias) {
    std::copy_n(layer.convolution.bias, channels, out);
  } else {
    std::fill_n(out, channels, 0.0f);
  }
  // Taps before the sequence's first token would add zeros.
  for (int tap = std::max(0, taps - 1 - chunk.position - (row - chunk.first)); tap < taps; ++tap) {
    const int own = row - chunk.first + tap - (taps - 1);  // counted from the chunk's first token
    const float* input = own >= 0
                             ? x.row(chunk.first + own) + layer.mixed
                             : state(*chunk.before) + layer.history + (own + taps - 1) * channels;
    const float* weights = layer.tap_weights.data() + tap * channels;
    for (int at = 0; at < channels; ++at) out[at] += weights[at] * input[at];
  }
}

// Oldest first, so that a state can be advanced in place.
void Recurrences::keep_history(const Layer& layer, const Chunk& chunk, Tensor x) const {
  const int channels = layer.convolution.channels, kept = layer.convolution.taps - 1;
  for (int at = 0; at < kept; ++at) {
    float* to = state(*chunk.after) + layer.history + at * channels;
    if (const int own = chunk.count - kept + at; own >= 0) {
      std::copy_n(x.row(chunk.first + own) + layer.mixed, channels, to);
    } else if (chunk.before) {
      std::copy_n(state(*chunk.before) + layer.history + (own + kept) * channels, channels, to);
    } else {
      std::fill_n(to, channels, 0.0f);
    }
  }
}

void Recurrences::prepare_scan(const Layer& layer, const float* x, float* mixed,
                               float* scratch) const {
  const bool delta = layer.kind == Kind::delta_rule;
  kernels_.silu(mixed, layer.convolution.channels, mixed);
  if (delta) {  // u / sqrt(u @ u + eps) is an RMSNorm over sqrt(size), and q is divided by it again
    const int keys = layer.key_heads * layer.key_size;
    const auto size = static_cast<float>(layer.key_size);
    const RunNorm unit{
        {layer.ones.data(), nullptr, kDeltaRuleEps / size}, layer.key_size, 2 * keys};
    normalise_runs(kernels_, unit, mixed, mixed, false, scratch);
    scale_row(mixed + layer.queries, 1 / size, keys);
    scale_row(mixed + layer.keys, 1 / std::sqrt(size), keys);
  }
  float* const decays = mixed + decays_column(layer);
  float* const rates = decays + layer.heads;
  for (int head = 0; head < layer.heads; ++head) {
    const float step = softplus(x[layer.steps + head] + layer.dt_bias[head]);
    const float decay = std::exp(-std::exp(layer.a_log[head]) * step);
    decays[head] = decay < kLeastDecay ? 0 : decay;
    rates[head] = delta ? 1 / (1 + std::exp(-x[layer.steps - layer.heads + head])) : step;
  }
}

void Recurrences::scan(const Layer& layer, const Chunk& chunk, int head, Tensor mixed,
                       Tensor out) const {
  const size_t strip = static_cast<size_t>(layer.key_size) * kStrip;
  size_t offset = layer.memory + head * strip * divide_up(layer.head_size, kStrip);
  const float* const row = mixed.row(chunk.first);
  const float* const decay = row + decays_column(layer) + head;
  const int key = head / (layer.heads / layer.key_heads) * layer.key_size;
  for (int column = 0; column < layer.head_size; column += kStrip, offset += strip) {
    float* const memory = state(*chunk.after) + offset;
    if (!chunk.before) {
      std::fill_n(memory, strip, 0.0f);
    } else if (chunk.before != chunk.after) {
      std::copy_n(state(*chunk.before) + offset, strip, memory);
    }
    const int value = head * layer.head_size + column;
    kernels_.scan({memory, layer.key_size, std::min(kStrip, layer.head_size - column), chunk.count,
                   layer.kind == Kind::delta_rule, layer.skip ? layer.skip[head] : 0,
                   row + layer.queries + key, row + layer.keys + key, row + layer.values + value,
                   decay, decay + layer.heads, mixed.stride, out.row(chunk.first) + value,
                   out.stride});
  }
}

void Recurrences::finish(const Layer& layer, const float* x, float* y, float* scratch) const {
  const int width = layer.heads * layer.head_size;
  if (layer.kind == Kind::delta_rule) {
    normalise_runs(kernels_, {layer.norm, layer.head_size, width}, y, y, false, scratch);
  }
  kernels_.silu(x + layer.gates, width, scratch);
  multiply_row(y, scratch, width);
  if (layer.kind == Kind::mamba2) {  // its gain spans the groups
    const RunNorm bare{
        {layer.ones.data(), nullptr, layer.norm.eps}, width / layer.key_heads, width};
    normalise_runs(kernels_, bare, y, y, false, scratch);
    multiply_row(y, layer.norm.gain, width);
  }
}

}  // namespace rowmill
