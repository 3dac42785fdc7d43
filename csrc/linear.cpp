#include "linear.h"

#include <algorithm>

namespace rowmill {
namespace {

constexpr int kFewestRowsApart = 96;  // below this, widening the weights once more shows
constexpr int kFewestRowsForPairs = 13;
constexpr int kRowsWorthATask = 8;

// Where there are enough rows, each thread keeps its own from one operation to the next, and they
// stay in its cache. Otherwise the threads divide the columns, and each weight is read once.
int chunks_for(int rows, int threads) {
  const int fewest = divide_up(rows, kChunkRows);
  return std::max(fewest, std::min(round_up(fewest, threads), rows / kFewestRowsApart));
}

}  // namespace

void Multiplier::apply(const Linear& linear, Tensor x, const Ints& adapter_starts, Tensor out,
                       bool accumulate, double& seconds, const Ints* blocks) {
  const int rows = adapter_starts.back();
  if (rows == 0) return;
  Product product{&linear.matrix, {}, out.data, out.stride, accumulate, nullptr, 0};
  Tensor delta{nullptr, static_cast<size_t>(linear.matrix.block_count) * kColumns};
  for (size_t adapter = 0; adapter < linear.adapters.size(); ++adapter) {
    const int first = adapter_starts[adapter], count = adapter_starts[adapter + 1] - first;
    const std::optional<LowRank>& term = linear.adapters[adapter];
    if (count > 0 && term) {
      if (!delta.data) {
        product.delta = delta.data = delta_.reserve<float>(rows * delta.stride);
        product.delta_from = first;
      }
      const Tensor low = tensor_in(low_, count, term->up.inputs);
      multiply(linear.norm, {x.row(first), x.stride}, count,
               {&term->down, {}, low.data, low.stride, false, nullptr, 0}, seconds, nullptr);
      multiply({}, low, count, {&term->up, {}, delta.row(first), delta.stride, false, nullptr, 0},
               seconds, nullptr);
    } else if (delta.data) {
      std::fill(delta.row(first), delta.row(first + count), 0.0f);
    }
  }
  multiply(linear.norm, x, rows, product, seconds, blocks);
}

void Multiplier::multiply(const Norm& norm, Tensor x, int rows, Product product, double& seconds,
                          const Ints* blocks) {
  const Matrix& matrix = *product.matrix;
  const Products& products = products_for(kernels_, matrix.format);
  const size_t groups = divide_up(matrix.inputs, matrix.group);
  product.x = {words_.reserve<Word>(groups * rows * kGroupWords), scales_.reserve<float>(rows),
               rows};
  for (Buffer& scratch : scratch_) scratch.reserve<float>(row_floats(matrix.inputs));
  {
    const Timed timed(rounding_seconds_);
    pool_.each(rows, kRowsWorthATask, [&](int row, int thread) {
      products.prepare(matrix, norm, x.row(row), x.stride, product.x, row,
                       scratch_[thread].as<float>());
    });
  }

  const Timed timed(seconds);
  const int columns = blocks ? static_cast<int>(blocks->size()) : matrix.block_count;
  const int chunks = chunks_for(rows, pool_.threads());
  // A thread takes its share of the blocks two at a time, which suits the widest tile. With few
  // rows the limit is memory, and single blocks end the threads closer together.
  const int grain = blocks || rows < kFewestRowsForPairs ? 1 : 2;
  const int shares = std::min(columns, divide_up(pool_.threads(), chunks));
  const int tasks = divide_up(divide_up(columns, shares), grain);
  pool_.run(chunks * shares * tasks, [&](int task, int) {
    const Part part = part_of(rows, task / tasks / shares, chunks);
    const Part share = part_of(columns, task / tasks % shares, shares);
    const int done = task % tasks * grain, column = share.first + done;
    if (done < share.count) {
      products.multiply(product, part.first, part.count, blocks ? (*blocks)[column] : column,
                        std::min(grain, share.count - done), column);
    }
  });
}

}  // namespace rowmill
