// What each instruction set implements, as plain data and a table of functions.
//
// A row's result never depends on its neighbours, on the tiling or on the thread: integer sums are
// exact, and every float sum has one fixed order.
#pragma once

#include "attention.h"
#include "matrix.h"

namespace rowmill {

// A recurrent head's memory is kept in strips of columns, since they never mix and one fits in L1.
constexpr int kStrip = 2 * kLanes;

// One strip S of one head, over a sequence's chunk. For each token:
//   S = decay * S;  S += outer(key, rate * (value - (corrects ? key @ S : 0)))
//   out = query @ S + skip * value
struct Scan {
  float* memory;  // [key_size][kStrip]
  int key_size;
  int columns;  // that are written to `out`; a whole strip of `value` is read
  int tokens;
  bool corrects;  // the delta rule does, and Mamba-2 does not
  float skip;
  const float *query, *key, *value, *decay, *rate;  // of the first token
  size_t stride;                                    // of those five
  float* out;
  size_t out_stride;
};

// Arrays of floats here are padded to a multiple of 16: logits with minus infinity, masses with 0.
struct Sampler {
  float (*largest)(const float* logits, int count);  // NaN if any is
  int (*find)(const float* logits, int count, float value);
  // Sums exp((logit - top) * sharpness), and keeps the terms unless `mass` is null.
  double (*exponentiate)(const float* logits, int count, float top, float sharpness, float* mass);
  double (*total)(const float* mass, int count, float least);
  // The largest mass such that those at least as large reach `wanted`, in number or in sum.
  // It is known to be at least `least`. `scratch` has room for count + 32.
  float (*threshold)(const float* mass, int count, float least, double wanted, bool by_number,
                     float* scratch);
};

struct Kernels {
  const char* name;
  Products products[static_cast<int>(Format::count)];  // null for w8a8, if `bytes` has no run
  ByteLayout bytes;
  Attending attending[static_cast<int>(CacheFormat::count)];  // likewise null for int8
  Fit fit;
  Sampler sampler;
  // Writes norm(x), padded with zeros to a multiple of 32.
  void (*normalise)(const float* x, int size, const Norm&, float* out);
  // These two read and write whole vectors, up to 15 floats past `count`.
  void (*silu)(const float* x, int count, float* out);
  void (*soft_cap)(float* x, int count, float shift, float limit);  // of x + shift
  void (*scan)(const Scan&);
  float (*read)(const float* data, size_t count);  // as fast as memory allows
};

static inline const Products& products_for(const Kernels& kernels, Format format) {
  return kernels.products[static_cast<int>(format)];
}

static inline const Attending& attending_for(const Kernels& kernels, CacheFormat format) {
  return kernels.attending[static_cast<int>(format)];
}

extern const Kernels kPortable, kAvx2, kAvxVnni, kAvx512, kAvx512Vnni, kNeon, kNeonDot, kNeonI8mm;

}  // namespace rowmill
