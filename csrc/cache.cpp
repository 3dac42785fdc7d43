#include "cache.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace rowmill {
namespace {

constexpr size_t kSlabBytes = size_t{32} << 20;

template <size_t Bytes>
void copy_strided(const char* from, char* to, int count, size_t stride) {
  for (int at = 0; at < count; ++at) std::memcpy(to + at * stride, from + at * stride, Bytes);
}

}  // namespace

Cache::Layer Cache::add_layer(const LayerCache& layer) {
  const int width = round_up(layer.head_size, kLanes), packed = per_word(layer.format);
  const size_t head_bytes = 2 * kLanes * width / packed * sizeof(Word) + sizeof(TokenScales);
  layers_.push_back({layer.kv_heads, width, packed, page_bytes_, head_bytes});
  page_bytes_ += layer.kv_heads * head_bytes;
  return layers_.back();
}

void Cache::reach(int page) {
  if (page < 0) throw std::out_of_range("a page id is negative");
  if (layers_.empty()) return;
  const size_t count = kSlabBytes / page_bytes() + 1;
  while (static_cast<size_t>(page) >= pages_.size()) {
    char* slab = slabs_.emplace_back(count * page_bytes()).as<char>();
    for (size_t index = 0; index < count; ++index) pages_.push_back(slab + index * page_bytes());
  }
}

void Cache::populate(int page, Pool& pool) {
  if (layers_.empty() || page < populated_) return;
  const int stretch = static_cast<int>(kHugePageBytes / page_bytes_) + 1, first = populated_;
  const int tasks = std::max(divide_up(page + 1 - first, stretch), std::min(pool.threads(), 4));
  populated_ = std::min(first + tasks * stretch, static_cast<int>(pages_.size()));
  pool.run(tasks, [&](int task, int) {
    const Part part = part_of(populated_ - first, task, tasks);
    for (int index = first + part.first; index < first + part.first + part.count; ++index) {
      volatile char* const start = pages_[index];  // `write` may have filled it already
      for (size_t at = 0; at < page_bytes_; at += 4096) start[at] = start[at];
    }
  });
}

void Cache::copy_slot(const Layer& layer, int from, int to) const {
  copy_token(layer, pages_[from / kLanes], from % kLanes, pages_[to / kLanes], to % kLanes);
}

void Cache::read(int page, int tokens, char* out) const {
  if (layers_.empty()) return;
  const char* source = pages_.at(page);
  if (tokens >= kLanes) {
    std::memcpy(out, source, page_bytes());
  } else {
    std::memset(out, 0, page_bytes());
    for (const Layer& layer : layers_) {
      for (int slot = 0; slot < tokens; ++slot) copy_token(layer, source, slot, out, slot);
    }
  }
  flip_keys(out, std::min(tokens, kLanes));
}

void Cache::write(int page, const char* data) {
  reach(page);
  if (layers_.empty()) return;
  std::memcpy(pages_[page], data, page_bytes());
  flip_keys(pages_[page], kLanes);
}

// 8-bit keys travel without their offset, so that an x86 and an Arm machine can exchange pages.
void Cache::flip_keys(char* page, int tokens) const {
  for (const Layer& layer : layers_) {
    for (int head = 0; layer.per_word == 4 && head < layer.kv_heads; ++head) {
      char* line = page + layer.offset + head * layer.head_bytes;
      for (int step = 0; step < layer.width / 4; ++step, line += kLanes * sizeof(Word)) {
        for (int at = 0; at < tokens * 4; ++at) line[at] ^= key_offset_;
      }
    }
  }
}

void Cache::copy_token(const Layer& layer, const char* from, int from_slot, char* to,
                       int to_slot) const {
  constexpr size_t kWord = sizeof(Word), kLine = kLanes * kWord;
  const int key_steps = layer.width / layer.per_word;
  const size_t values = key_steps * kLine;
  const auto value = [&](int slot) {
    return values + slot / layer.per_word * layer.width * kWord +
           slot % layer.per_word * kWord / layer.per_word;
  };
  const size_t from_value = value(from_slot), to_value = value(to_slot);
  from += layer.offset, to += layer.offset;
  for (int head = 0; head < layer.kv_heads;
       ++head, from += layer.head_bytes, to += layer.head_bytes) {
    const char* from_lane = from + from_slot * kWord;
    char* to_lane = to + to_slot * kWord;
    copy_strided<kWord>(from_lane, to_lane, key_steps, kLine);
    copy_strided<kWord>(from_lane + 2 * values, to_lane + 2 * values, sizeof(TokenScales) / kLine,
                        kLine);
    if (layer.per_word == 4) {
      copy_strided<kWord / 4>(from + from_value, to + to_value, layer.width, kWord);
    } else if (layer.per_word == 2) {
      copy_strided<kWord / 2>(from + from_value, to + to_value, layer.width, kWord);
    } else {
      copy_strided<kWord>(from + from_value, to + to_value, layer.width, kWord);
    }
  }
}

}  // namespace rowmill
