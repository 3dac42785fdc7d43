#include "experts.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace rowmill {
namespace {

// A wave ends once it has this many rows for each thread, so that its tensors stay in the cache.
constexpr int kWaveRows = 64;

}  // namespace

void Router::apply(const Experts& layer, Tensor x, int rows, Tensor out, bool accumulate) {
  if (rows == 0) return;
  const int width = layer.router.matrix.inputs, inner_width = layer.experts[0].down.inputs;
  const Tensor logits = tensor_in(logits_, rows, static_cast<int>(layer.experts.size()));
  const Tensor normed = tensor_in(normed_, rows, width);
  exact_.apply(layer.router, x, {0, rows}, logits, false, seconds_.routing);
  {
    const Timed timed(seconds_.routing);
    picks_.resize(static_cast<size_t>(rows) * layer.active);
    pool_.each(rows, kRowsWorthATask, [&](int row, int) {
      choose(layer, logits.row(row), &picks_[static_cast<size_t>(row) * layer.active]);
      kernels_.normalise(x.row(row), width, layer.norm, normed.row(row));
      if (!accumulate) std::fill_n(out.row(row), width, 0.0f);
    });
    sort_picks(layer);
  }
  for (size_t next = 0; next < groups_.size();) {
    Wave wave{&groups_[next], 0, groups_[next].first, 0};
    for (; next < groups_.size() && wave.count < kWaveRows * pool_.threads(); ++next) {
      ++wave.group_count;
      wave.count += groups_[next].count;
    }
    const Tensor inner = tensor_in(inner_, wave.count, inner_width);
    const Tensor results = tensor_in(results_, wave.count, width);
    multiply(wave, &Expert::up, normed, &row_at_[wave.first], inner);
    multiply(wave, &Expert::down, inner, nullptr, results);
    add_results(wave, results, layer.active, width, out);
  }
}

// Logits that are NaN still give `active` distinct experts, whose shares may then be NaN.
void Router::choose(const Experts& layer, const float* logits, Pick* picks) {
  const int count = static_cast<int>(layer.experts.size()), active = layer.active;
  for (int expert = 0; expert < count; ++expert) {  // an insertion sort, with logits as shares
    int at = std::min(expert, active);
    for (; at > 0 && picks[at - 1].share < logits[expert]; --at) {
      if (at < active) picks[at] = picks[at - 1];
    }
    if (at < active) picks[at] = {expert, logits[expert], 0};
  }
  const float top = picks[0].share;
  float total = 0;
  for (int at = 0; at < (layer.renormalised ? active : count); ++at) {
    total += std::exp((layer.renormalised ? picks[at].share : logits[at]) - top);
  }
  for (Pick* pick = picks; pick != picks + active; ++pick) {
    const float scale = layer.scales ? layer.scales[pick->expert] : 1;
    pick->share = std::exp(pick->share - top) / total * scale;
  }
  std::sort(picks, picks + active,
            [](const Pick& a, const Pick& b) { return a.expert < b.expert; });
}

void Router::sort_picks(const Experts& layer) {
  Ints starts(layer.experts.size() + 1, 0);
  for (const Pick& pick : picks_) ++starts[pick.expert + 1];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  groups_.clear();
  for (size_t expert = 0; expert < layer.experts.size(); ++expert) {
    const int count = starts[expert + 1] - starts[expert], parts = divide_up(count, kChunkRows);
    for (int index = 0; index < parts; ++index) {
      const Part part = part_of(count, index, parts);
      groups_.push_back({&layer.experts[expert], starts[expert] + part.first, part.count});
    }
  }
  row_at_.resize(picks_.size());
  for (size_t at = 0; at < picks_.size(); ++at) {
    picks_[at].place = starts[picks_[at].expert]++;
    row_at_[picks_[at].place] = static_cast<int>(at / layer.active);
  }
}

// Row i of `out` is for the wave's place i, whose input is row `rows[i]` of x, or else row i.
// Each expert has its own balance, so each rounds its own copy of a row: under 1% of its work.
void Router::multiply(const Wave& wave, Matrix Expert::* which, Tensor x, const int32_t* rows,
                      Tensor out) {
  const Matrix& any = wave.groups->expert->*which;
  const Operand operand = inputs_.reserve(any, wave.count);
  scratch_.reserve(row_floats(any.inputs));
  {
    const Timed timed(seconds_.rounding);
    const auto input = [&](int at) { return x.row(rows ? rows[at] : at); };
    pool_.each(wave.count, kRowsWorthATask, [&](int at, int thread) {
      const Group* group = std::partition_point(
          wave.groups, wave.groups + wave.group_count,
          [&](const Group& own) { return own.first + own.count <= wave.first + at; });
      const size_t to_next = input(std::min(at + 1, wave.count - 1)) - input(at);
      const Matrix& matrix = group->expert->*which;
      products_for(kernels_, matrix.format)
          .prepare(matrix, {}, input(at), to_next, operand, at, scratch_.of(thread));
    });
  }

  const Timed timed(seconds_.matmul);
  const int tasks = divide_up(any.block_count, 2);  // for each group
  pool_.run(wave.group_count * tasks, [&](int task, int) {
    const Group& group = wave.groups[task / tasks];
    const int block = task % tasks * 2;
    const Matrix& matrix = group.expert->*which;
    products_for(kernels_, matrix.format)
        .multiply({&matrix, operand, out.data, out.stride, false, nullptr, 0},
                  group.first - wave.first, group.count, block,
                  std::min(2, any.block_count - block), block);
  });
}

// Waves rise by expert too, so a row's sum has one order wherever they end.
void Router::add_results(const Wave& wave, Tensor results, int active, int width, Tensor out) {
  const Timed timed(seconds_.routing);
  pool_.each(static_cast<int>(picks_.size() / active), kRowsWorthATask, [&](int row, int) {
    const Pick* const picks = &picks_[static_cast<size_t>(row) * active];
    float* const sums = out.row(row);
    for (const Pick* pick = picks; pick != picks + active; ++pick) {
      if (pick->place < wave.first || pick->place >= wave.first + wave.count) continue;
      const float* const result = results.row(pick->place - wave.first);
      const float share = pick->share;
      for (int at = 0; at < width; ++at) sums[at] += share * result[at];
    }
  });
}

}  // namespace rowmill
