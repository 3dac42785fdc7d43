// IEEE float16, one value at a time.
#pragma once

#include <math.h>
#include <string.h>

#include <cstdint>

namespace rowmill {

constexpr uint16_t kHalfSign = 0x8000, kHalfInfinity = 0x7C00;

static inline uint16_t half_at(const void* place) {
  uint16_t half;
  memcpy(&half, place, sizeof half);
  return half;
}

static inline float from_half(uint16_t half) {
  const uint32_t size = half & ~kHalfSign;
  float value = static_cast<float>(size) / (1 << 24);  // if it is subnormal
  if (size >= 1024) {
    const uint32_t wide = (size << 13) + ((size >= kHalfInfinity ? 224u : 112u) << 23);
    memcpy(&value, &wide, sizeof value);
  }
  return half & kHalfSign ? -value : value;
}

// Rounds away from zero. What is too large, or NaN, becomes infinite.
static inline uint16_t to_half(float value) {
  const float size = fabsf(value);
  uint32_t wide;
  memcpy(&wide, &size, sizeof wide);
  const uint32_t half = !(size <= 65504)      ? kHalfInfinity
                        : size < 1.0f / 16384 ? static_cast<uint32_t>(ceilf(size * (1 << 24)))
                                              : (wide - (112u << 23) + 8191) >> 13;
  return static_cast<uint16_t>(half | (value < 0 ? kHalfSign : 0));
}

}  // namespace rowmill
