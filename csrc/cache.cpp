#include "cache.h"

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

Cache::Cache(int layers, int kv_heads, int head_size, int per_word)
    : layers_(layers),
      kv_heads_(kv_heads),
      width_(round_up(head_size, kLanes)),
      per_word_(per_word),
      head_bytes_(2 * kLanes * width_ / per_word * sizeof(Word) + sizeof(TokenScales)) {}

void Cache::reach(int page) {
  if (page < 0) throw std::out_of_range("a page id is negative");
  const size_t count = kSlabBytes / page_bytes() + 1;
  while (static_cast<size_t>(page) >= pages_.size()) {
    char* slab = slabs_.emplace_back(count * page_bytes()).as<char>();
    for (size_t index = 0; index < count; ++index) pages_.push_back(slab + index * page_bytes());
  }
}

void Cache::copy_slot(int layer, int from, int to) const {
  const size_t offset = layer * layer_bytes();
  copy_token(pages_[from / kLanes] + offset, from % kLanes, pages_[to / kLanes] + offset,
             to % kLanes, kv_heads_);
}

void Cache::read(int page, int tokens, char* out) const {
  const char* source = pages_.at(page);
  if (tokens >= kLanes) {
    std::memcpy(out, source, page_bytes());
    return;
  }
  std::memset(out, 0, page_bytes());
  for (int slot = 0; slot < tokens; ++slot)
    copy_token(source, slot, out, slot, layers_ * kv_heads_);
}

void Cache::write(int page, const char* data) {
  reach(page);
  std::memcpy(pages_[page], data, page_bytes());
}

void Cache::copy_token(const char* from, int from_slot, char* to, int to_slot, int heads) const {
  constexpr size_t kWord = sizeof(Word), kLine = kLanes * kWord;
  const int key_steps = width_ / per_word_;
  const size_t values = key_steps * kLine;
  const auto value = [&](int slot) {
    return values + slot / per_word_ * width_ * kWord + slot % per_word_ * kWord / 2;
  };
  const size_t from_value = value(from_slot), to_value = value(to_slot);
  for (int head = 0; head < heads; ++head, from += head_bytes_, to += head_bytes_) {
    const char* from_lane = from + from_slot * kWord;
    char* to_lane = to + to_slot * kWord;
    copy_strided<kWord>(from_lane, to_lane, key_steps, kLine);
    copy_strided<kWord>(from_lane + 2 * values, to_lane + 2 * values, sizeof(TokenScales) / kLine,
                        kLine);
    if (per_word_ == 2) {
      copy_strided<kWord / 2>(from + from_value, to + to_value, width_, kWord);
    } else {
      copy_strided<kWord>(from + from_value, to + to_value, width_, kWord);
    }
  }
}

}  // namespace rowmill
