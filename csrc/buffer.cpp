#include "buffer.h"

#include <cstdint>
#include <cstring>
#include <new>

#if defined(__SANITIZE_ADDRESS__)
#define ROWMILL_GUARDED
#elif defined(_WIN32)
#include <windows.h>
#else
#include <sys/mman.h>
#endif

namespace rowmill {

#if defined(ROWMILL_GUARDED)  // AddressSanitizer watches only the bounds of what it allocates

Buffer::Buffer(size_t bytes)
    : mapping_(::operator new(bytes, std::align_val_t{64})), bytes_(bytes) {
  data_ = static_cast<char*>(std::memset(mapping_, 0, bytes));
}
Buffer::~Buffer() { ::operator delete(mapping_, std::align_val_t{64}); }

#elif defined(_WIN32)

Buffer::Buffer(size_t bytes) : bytes_(bytes) {
  mapping_ = VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
  if (!mapping_) throw std::bad_alloc();
  data_ = static_cast<char*>(mapping_);
}
Buffer::~Buffer() {
  if (mapping_) VirtualFree(mapping_, 0, MEM_RELEASE);
}

#else

Buffer::Buffer(size_t bytes) {
  const bool huge = bytes >= kHugePageBytes / 4;
  bytes_ = huge ? (bytes + kHugePageBytes - 1) / kHugePageBytes * kHugePageBytes : bytes;
  mapped_ = huge ? bytes_ + kHugePageBytes : bytes_;
  mapping_ = mmap(nullptr, mapped_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (mapping_ == MAP_FAILED) throw std::bad_alloc();
  data_ = static_cast<char*>(mapping_);
  if (huge) {
    data_ += -reinterpret_cast<uintptr_t>(data_) % kHugePageBytes;
#if defined(MADV_HUGEPAGE)
    madvise(data_, bytes_, MADV_HUGEPAGE);
#endif
  }
}
Buffer::~Buffer() {
  if (mapping_) munmap(mapping_, mapped_);
}

#endif

}  // namespace rowmill
