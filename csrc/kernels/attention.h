// Attention over the paged cache, a block of 64 positions at a time.
//
// Neighbouring queries whose block has the same pages form one matrix product, so a shared prefix
// is read once.
#pragma once

#include "kernels/fold.h"

namespace rowmill {
namespace {

// Queries `first` to `stop` see the same pages in the block at `start`.
struct Run {
  int start, first, stop, pages;
};

// The run after `run`: later queries in the same block, else the next block. Empty at the end.
inline Run next_run(const QueryState* queries, int count, int last_position, Run run) {
  int first = run.stop;
  while (first == count || !queries[first].sees(run.start)) {
    if (first < count) {
      ++first;
    } else if ((run.start += kBlockKeys) <= last_position) {
      first = 0;
    } else {
      return {};
    }
  }
  const int32_t* table = queries[first].table;
  const int page = run.start / kLanes;
  int stop = first, farthest = 0;
  for (; stop < count && queries[stop].sees(run.start); ++stop) {
    if (const int32_t* own = queries[stop].table; own != table) {
      if (memcmp(own + page, table + page, kBlockPages * sizeof(int32_t)) != 0) break;
      table = own;
    }
    farthest = larger(farthest, queries[stop].latest);
  }
  return {run.start, first, stop, smaller(kBlockPages, (farthest - run.start) / kLanes + 1)};
}

template <class A>
void attend(const Attend& job, int kv_head, int first_query, int count, float* scratch) {
  const Attention& attention = *job.attention;
  const int size = attention.head_size, sharing = attention.heads / attention.kv_heads;
  const size_t offset = attention.offset + kv_head * attention.head_bytes;
  const auto each_query = [&](auto body) {  // with its token, and its head
    int token = first_query / sharing, head = first_query % sharing;
    for (int index = 0; index < count; ++index) {
      body(index, token, kv_head * sharing + head);
      if (++head == sharing) head = 0, ++token;
    }
  };
  const auto query_of = [&](int owner, int head) {
    const int row = attention.borrowed ? owner : job.tokens[owner].row;
    return job.qkv + row * job.qkv_stride + head * query_stride(attention);
  };
  Fold<A> fold(size);
  fold.cap = attention.cap * kLog2E;
  const int padded = fold.padded;
  fold.words = reinterpret_cast<Word*>(scratch);
  fold.outputs = scratch + count * padded;
  fold.totals = fold.outputs + count * padded;
  memset(fold.outputs, 0, count * (padded + kLanes) * sizeof(float));

  int first_position = INT32_MAX, last_position = 0;
  each_query([&](int index, int owner, int head) {
    const Token& token = job.tokens[owner];
    const float* query = query_of(owner, head);
    for (int at = 0; at < size; at += kLanes) {
      prefetch<Level::second>(address_of(query + at) + 2 * job.qkv_stride * sizeof(float));
    }
    auto [scale, start] = encode_head<A>(query, attention, attention.q_norm, token,
                                         fold.words + index * padded / A::per_word);
    if (attention.growth_span) {
      const int spans = token.position / attention.growth_span;
      scale *= 1 + attention.growth_rate * log1pf(static_cast<float>(spans));
    }
    const int earliest = attention.window ? larger(0, token.position - attention.window + 1) : 0;
    const int latest = attention.causal ? token.position : token.last;
    fold.queries[index] = {table_of(attention, token),       earliest,   latest,
                           scale * attention.scale * kLog2E, -kInfinity, start};
    first_position = smaller(first_position, earliest);
    last_position = larger(last_position, latest);
  });

  const auto head = [&](const Run& run, int page) {  // past the run's last page, that one again
    const int32_t* table = fold.queries[run.first].table + run.start / kLanes;
    return job.pages[table[smaller(page, run.pages - 1)]] + offset;
  };
  const Run before{first_position / kBlockKeys * kBlockKeys, 0, 0, 0};
  for (Run run = next_run(fold.queries, count, last_position, before); run.pages;) {
    const Run next = next_run(fold.queries, count, last_position, run);
    uintptr_t ahead[kBlockPages];
    for (int page = 0; page < next.pages; ++page) ahead[page] = address_of(head(next, page));
    for (int page = 0; page < kBlockPages; ++page) fold.heads[page] = head(run, page);
    fold.start = run.start;
    fold.pages = run.pages;
    fold_block(fold, run.first, run.stop - run.first, ahead, next.pages);
    run = next;
  }

  each_query([&](int index, int owner, int head) {
    float total = sum_of(load(fold.totals + index * kLanes));
    if (attention.sinks) {
      const float sink = attention.sinks[head] * kLog2E - fold.queries[index].reference;
      total += A::largest_weight * exp2f(sink);
    }
    const float factor = 1 / total;
    float* sums = fold.outputs + index * padded;
    for (int at = 0; attention.gated && at < size; at += kLanes) {
      store(sums + at, mul(load(sums + at), sigmoid(load(query_of(owner, head) + size + at))));
    }
    float* out = job.out + owner * job.out_stride + head * size;
    int at = 0;
    for (; at + kLanes <= size; at += kLanes) store(out + at, mul(load(sums + at), splat(factor)));
    for (; at < size; ++at) out[at] = sums[at] * factor;
  });
}

}  // namespace
}  // namespace rowmill
