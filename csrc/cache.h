// The memory of the keys and values. A page holds 16 tokens of every kv head of its layers.
#pragma once

#include <vector>

#include "buffer.h"
#include "kernels.h"
#include "pool.h"

namespace rowmill {

struct LayerCache {
  int kv_heads, head_size;
  bool windowed;
  CacheFormat format;
};

// One numbering of pages. A model has two: for the layers with a window, and for the others.
class Cache {
 public:
  struct Layer {
    int kv_heads, width, per_word;
    size_t offset, head_bytes;
  };

  explicit Cache(ByteLayout bytes) : key_offset_(static_cast<char>(bytes.offset)) {}

  Layer add_layer(const LayerCache& layer);  // before any page is reached
  size_t page_bytes() const { return page_bytes_; }
  char* const* pages() const { return pages_.data(); }

  void reach(int page);  // takes memory for the pages up to this one
  // Has the system hand that memory over now, and up to 8 MB more, on several threads. Otherwise
  // all of them would wait for each huge page in turn.
  void populate(int page, Pool& pool);
  void copy_slot(const Layer& layer, int from, int to) const;
  void read(int page, int tokens, char* out) const;  // zeros in the slots from `tokens` on
  void write(int page, const char* data);

 private:
  void copy_token(const Layer& layer, const char* from, int from_slot, char* to, int to_slot) const;
  void flip_keys(char* page, int tokens) const;

  char key_offset_;
  std::vector<Layer> layers_;
  size_t page_bytes_ = 0;
  int populated_ = 0;  // pages
  std::vector<Buffer> slabs_;
  std::vector<char*> pages_;
};

}  // namespace rowmill
