// The memory of the keys and values. A page holds 16 tokens of every layer and kv head.
#pragma once

#include <vector>

#include "buffer.h"
#include "kernels.h"

namespace rowmill {

class Cache {
 public:
  Cache(int layers, int kv_heads, int head_size, int per_word);

  size_t head_bytes() const { return head_bytes_; }
  size_t layer_bytes() const { return head_bytes_ * kv_heads_; }
  size_t page_bytes() const { return layer_bytes() * layers_; }
  char* const* pages() const { return pages_.data(); }

  void reach(int page);  // takes memory for the pages up to this one
  void copy_slot(int layer, int from, int to) const;
  void read(int page, int tokens, char* out) const;  // zeros in the slots from `tokens` on
  void write(int page, const char* data);

 private:
  void copy_token(const char* from, int from_slot, char* to, int to_slot, int heads) const;

  int layers_, kv_heads_, width_, per_word_;
  size_t head_bytes_;
  std::vector<Buffer> slabs_;
  std::vector<char*> pages_;
};

}  // namespace rowmill
