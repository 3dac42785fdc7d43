#include "linear.h"

#include <algorithm>

namespace rowmill {
namespace {

constexpr int kFewestRowsApart = 96;  // below this, widening the weights once more shows
constexpr int kFewestRowsForPairs = 13;
constexpr int kTasksForEachThread = 3;  // so that a fast core can take work from a slow one

// Where there are enough rows, each thread keeps its own from one operation to the next, and they
// stay in its cache. Otherwise the threads divide the columns, and each weight is read once. A
// matrix with too few columns for that is cut into shorter chunks all the same.
int chunks_for(int rows, int blocks, int threads) {
  const int fewest = divide_up(rows, kChunkRows);
  const int apart = std::min(round_up(fewest, threads), rows / kFewestRowsApart);
  const int wanted =
      threads > 1 ? divide_up(kTasksForEachThread * threads, divide_up(blocks, 2)) : 1;
  return std::max({fewest, apart, std::min(wanted, rows / kFewestRowsForPairs)});
}

}  // namespace

void unpack_weights(const Kernels& kernels, const Matrix& matrix, int output, float* out) {
  products_for(kernels, matrix.format).unpack(matrix, output, out);
  for (int at = 0; matrix.centre && at < matrix.inputs; ++at) out[at] += matrix.centre[at];
}

Product Multiplier::apply(const Linear& linear, Tensor x, const Ints& adapter_starts, Tensor out,
                          bool accumulate, double& seconds, const Ints* blocks) {
  const int rows = adapter_starts.back();
  Product product{&linear.matrix, {}, out.data, out.stride, accumulate, nullptr, 0};
  if (rows == 0) return product;
  product.x = prepare(linear.matrix, linear.norm, x, rows, inputs_);
  Tensor delta{nullptr, static_cast<size_t>(linear.matrix.block_count) * kColumns};
  for (size_t adapter = 0; adapter < linear.adapters.size(); ++adapter) {
    const int first = adapter_starts[adapter], count = adapter_starts[adapter + 1] - first;
    const std::optional<LowRank>& term = linear.adapters[adapter];
    if (count > 0 && term) {
      if (!delta.data) {
        product.delta = delta.data = delta_.reserve<float>(rows * delta.stride);
        product.delta_from = first;
      }
      add_term(linear, *term, x, product.x, {first, count}, delta, seconds);
    } else if (delta.data) {
      std::fill(delta.row(first), delta.row(first + count), 0.0f);
    }
  }
  multiply(product, {0, rows}, seconds, blocks);
  return product;
}

void Multiplier::add_term(const Linear& linear, const LowRank& term, Tensor x,
                          const Operand& rounded, Part rows, Tensor delta, double& seconds) {
  const Tensor all = tensor_in(low_, rows.first + rows.count, term.up.inputs);
  const Tensor low{all.row(rows.first), all.stride};
  if (term.down.format == Format::w8a8) {
    multiply({&term.down, rounded, all.data, all.stride, false, nullptr, 0}, rows, seconds);
  } else {
    const Operand own =
        prepare(term.down, linear.norm, {x.row(rows.first), x.stride}, rows.count, low_inputs_);
    multiply({&term.down, own, low.data, low.stride, false, nullptr, 0}, {0, rows.count}, seconds);
  }
  const Operand ranks = prepare(term.up, {}, low, rows.count, low_inputs_);
  multiply({&term.up, ranks, delta.row(rows.first), delta.stride, false, nullptr, 0},
           {0, rows.count}, seconds);
}

Operand Multiplier::prepare(const Matrix& matrix, const Norm& norm, Tensor x, int rows,
                            OperandBuffer& buffer) {
  const Timed timed(rounding_seconds_);
  const Products& products = products_for(kernels_, matrix.format);
  const Operand operand = buffer.reserve(matrix, rows);
  scratch_.reserve(row_floats(matrix.inputs));
  pool_.each(rows, kRowsWorthATask, [&](int row, int thread) {
    products.prepare(matrix, norm, x.row(row), x.stride, operand, row, scratch_.of(thread));
  });
  return operand;
}

void Multiplier::multiply(const Product& product, Part rows, double& seconds, const Ints* blocks) {
  const Timed timed(seconds);
  const Products& products = products_for(kernels_, product.matrix->format);
  const int columns = blocks ? static_cast<int>(blocks->size()) : product.matrix->block_count;
  const int chunks = chunks_for(rows.count, columns, pool_.threads());
  // A thread takes its share of the blocks two at a time, which suits the widest tile. With few
  // rows the limit is memory, and single blocks end the threads closer together.
  const int grain = blocks || rows.count < kFewestRowsForPairs ? 1 : 2;
  const int shares = std::min(columns, divide_up(pool_.threads(), chunks));
  const int tasks = divide_up(divide_up(columns, shares), grain);
  pool_.run(chunks * shares * tasks, [&](int task, int) {
    const Part part = part_of(rows.count, task / tasks / shares, chunks);
    const Part share = part_of(columns, task / tasks % shares, shares);
    const int done = task % tasks * grain, column = share.first + done;
    if (done < share.count) {
      products.multiply(product, rows.first + part.first, part.count,
                        blocks ? (*blocks)[column] : column, std::min(grain, share.count - done),
                        column);
    }
  });
}

}  // namespace rowmill
