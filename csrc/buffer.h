// Zeroed memory straight from the system, which takes none until it is touched.
#pragma once

#include <cstddef>
#include <utility>
#include <vector>

namespace rowmill {

constexpr size_t kHugePageBytes = size_t{2} << 20;

class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(size_t bytes);  // throws std::bad_alloc
  Buffer(Buffer&& other) noexcept { *this = std::move(other); }
  Buffer& operator=(Buffer&& other) noexcept {
    std::swap(mapping_, other.mapping_);
    std::swap(mapped_, other.mapped_);
    std::swap(data_, other.data_);
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Buffer();

  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data_);
  }

  // Makes room for `count` values. What it held is lost if it has to grow.
  template <class T>
  T* reserve(size_t count) {
    if (count * sizeof(T) > bytes_) {
      *this = Buffer();
      *this = Buffer(count * sizeof(T));
    }
    return as<T>();
  }

 private:
  void* mapping_ = nullptr;
  size_t mapped_ = 0;
  char* data_ = nullptr;
  size_t bytes_ = 0;
};

// Floats for each thread of a pool.
class Scratch {
 public:
  explicit Scratch(int threads) : buffers_(threads) {}

  void reserve(size_t floats) {
    for (Buffer& buffer : buffers_) buffer.reserve<float>(floats);
  }
  float* of(int thread) const { return buffers_[thread].as<float>(); }

 private:
  std::vector<Buffer> buffers_;
};

}  // namespace rowmill
