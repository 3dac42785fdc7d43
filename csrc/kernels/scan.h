// A recurrent layer's memory, advanced one token at a time, so that chunks may end anywhere.
#pragma once

#include "kernels/math.h"

namespace rowmill {
namespace {

void scan(const Scan& job) {
  float* const end = job.memory + job.key_size * kStrip;
  for (int token = 0; token < job.tokens; ++token) {
    const size_t row = token * job.stride;
    const F decay = splat(job.decay[row]), rate = splat(job.rate[row]);
    F recalled[2] = {splat(0), splat(0)};
    const float* key = job.key + row;
    for (const float* s = job.memory; job.corrects && s != end; s += kStrip, ++key) {
      ROWMILL_UNROLL for (int half = 0; half < 2; ++half) {
        recalled[half] = mul_add(load(s + half * kLanes), splat(*key), recalled[half]);
      }
    }
    F change[2], result[2];
    ROWMILL_UNROLL for (int half = 0; half < 2; ++half) {
      const F value = load(job.value + row + half * kLanes);
      change[half] = mul(sub(value, mul(recalled[half], decay)), rate);
      result[half] = mul(value, splat(job.skip));
    }
    key = job.key + row;
    const float* query = job.query + row;
    for (float* s = job.memory; s != end; s += kStrip, ++key, ++query) {
      ROWMILL_UNROLL for (int half = 0; half < 2; ++half) {
        const F kept = mul_add(change[half], splat(*key), mul(load(s + half * kLanes), decay));
        store(s + half * kLanes, kept);
        result[half] = mul_add(kept, splat(*query), result[half]);
      }
    }
    alignas(64) float strip[kStrip];
    ROWMILL_UNROLL for (int half = 0; half < 2; ++half) store(strip + half * kLanes, result[half]);
    memcpy(job.out + token * job.out_stride, strip, job.columns * sizeof(float));
  }
}

}  // namespace
}  // namespace rowmill
