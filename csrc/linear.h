// Linear layers, with their adapters, shared out among the threads.
#pragma once

#include <optional>
#include <vector>

#include "batch.h"
#include "buffer.h"
#include "pool.h"
#include "timed.h"

namespace rowmill {

struct Tensor {
  float* data;
  size_t stride;

  float* row(size_t index) const { return data + index * stride; }
};

// Rows a multiple of 4 KB apart would fight over one set of the L1 cache.
inline size_t stride_for(int width) { return row_floats(width) + kLanes; }

inline Tensor tensor_in(Buffer& buffer, int rows, int width) {
  return {buffer.reserve<float>(rows * stride_for(width)), stride_for(width)};
}

// The memory of a product's rounded inputs.
class OperandBuffer {
 public:
  Operand reserve(const Matrix& matrix, int rows) {
    const size_t groups = divide_up(matrix.inputs, matrix.group);
    return {words_.reserve<Word>(groups * rows * kGroupWords), scales_.reserve<float>(rows), rows};
  }

 private:
  Buffer words_, scales_;
};

// Writes one output's weights, with their `centre`, to `out`, which has row_floats.
void unpack_weights(const Kernels& kernels, const Matrix& matrix, int output, float* out);

struct LowRank {
  // `up` has the columns of the layer's own matrix. In w8a8, `down` has that one's balance, and so
  // reads the same rounded inputs.
  Matrix down, up;
};

struct Linear {
  Matrix matrix;
  Norm norm;
  std::vector<std::optional<LowRank>> adapters;  // by index
};

class Multiplier {
 public:
  Multiplier(const Kernels& kernels, Pool& pool, double& rounding_seconds)
      : kernels_(kernels),
        pool_(pool),
        rounding_seconds_(rounding_seconds),
        scratch_(pool.threads()) {}

  // Rows `adapter_starts[a]` to `adapter_starts[a + 1]` have adapter a. With `blocks`, only those
  // blocks of the matrix are computed, and `out` gets them side by side. The result's operand lasts
  // until the next call.
  Product apply(const Linear& linear, Tensor x, const Ints& adapter_starts, Tensor out,
                bool accumulate, double& seconds, const Ints* blocks = nullptr);

 private:
  Operand prepare(const Matrix& matrix, const Norm& norm, Tensor x, int rows,
                  OperandBuffer& buffer);
  void multiply(const Product& product, Part rows, double& seconds, const Ints* blocks = nullptr);
  void add_term(const Linear& linear, const LowRank& term, Tensor x, const Operand& rounded,
                Part rows, Tensor delta, double& seconds);

  const Kernels& kernels_;
  Pool& pool_;
  double& rounding_seconds_;
  Scratch scratch_;
  OperandBuffer inputs_, low_inputs_;
  Buffer low_, delta_;
};

}  // namespace rowmill
