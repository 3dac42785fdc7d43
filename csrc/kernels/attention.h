// Causal attention over the paged cache, a block of 64 positions at a time.
//
// Lanes are keys. Neighbouring queries whose block has the same pages form one matrix product, so
// a shared prefix is read once. Each value's scale is folded into its score as a logarithm: the
// product with the values is then all integers, and a weight is rounded relative to the largest
// contribution of its block.
#pragma once

#include "kernels/heads.h"

namespace rowmill {
namespace {

constexpr int kBlockKeys = kBlockPages * kLanes;
// A query's sums are relative to 2^reference, which moves only when a block outgrows it this much.
constexpr float kHeadroom = 24;

struct QueryState {
  const Token* token;
  float scale;  // turns a dot product into a score in powers of 2
  float reference;
};

template <class A>
struct Fold {
  HeadLayout<A> layout;
  int padded;  // head size
  QueryState* queries;
  Word* words;     // [queries][padded]
  float* outputs;  // [queries][padded]
  float* totals;   // [queries][kLanes]
  const char* heads[kBlockPages];
  int start;  // position of the block
  int pages;  // of the block, that some query sees
  // The lines to fetch meanwhile: `ahead_pace` bytes of each of the next pages for each step.
  uintptr_t ahead[kBlockPages], ahead_pace, ahead_done;

  const TokenScales& scales(int page) const {
    return *reinterpret_cast<const TokenScales*>(heads[page] + layout.scales);
  }
};

template <class A, int Rows>
ROWMILL_INLINE void score(const Fold<A>& fold, int first, float (*scores)[kBlockKeys]) {
  for (int page = 0; page < fold.pages; page += kTilePanels) {
    Tile<A, Rows, kTilePanels> tile;
    const Word* query = fold.words + first * fold.padded;
    const Word* keys[kTilePanels];
    ROWMILL_UNROLL for (int panel = 0; panel < kTilePanels; ++panel) {
      keys[panel] = reinterpret_cast<const Word*>(fold.heads[page + panel]);
    }
    const size_t steps = fold.layout.key_steps, stride = fold.padded;
    size_t step = 0;
    do {
      typename A::Right right[kTilePanels];
      ROWMILL_UNROLL for (int panel = 0; panel < kTilePanels; ++panel) {
        right[panel] = A::right(keys[panel] + step * kLanes);
      }
      tile.step(query + step, stride, right);
    } while (++step < steps);
    ROWMILL_UNROLL for (int panel = 0; panel < kTilePanels; ++panel) {
      const TokenScales& scales = fold.scales(page + panel);
      const F key = load(scales.key), value = load(scales.log2_value);
      ROWMILL_UNROLL for (int row = 0; row < Rows; ++row) {
        const F dots = mul(A::result(tile.sums[row][panel]), key);
        store(scores[row] + (page + panel) * kLanes,
              mul_add(dots, splat(fold.queries[first + row].scale), value));
      }
    }
  }
}

template <class A>
ROWMILL_APART void move_reference(const Fold<A>& fold, int index, float to) {
  const F factor = exp2_of(splat(fold.queries[index].reference - to));
  fold.queries[index].reference = to;
  float* output = fold.outputs + index * fold.padded;
  for (int at = 0; at < fold.padded; at += kLanes)
    store(output + at, mul(load(output + at), factor));
  store(fold.totals + index * kLanes, mul(load(fold.totals + index * kLanes), factor));
}

// Turns scores into weights relative to their row's largest, and says what that one is worth.
template <class A, int Rows>
ROWMILL_INLINE void weigh(const Fold<A>& fold, int first, float (*scores)[kBlockKeys],
                          Word (*weights)[kBlockKeys], float* worth) {
  float tops[Rows];
  ROWMILL_UNROLL for (int row = 0; row < Rows; ++row) {
    const QueryState& query = fold.queries[first + row];
    float* s = scores[row];
    if (const int seen = query.token->position + 1 - fold.start; seen < kBlockKeys) {
      for (int at = seen / kLanes * kLanes; at < kBlockKeys; at += kLanes) {
        store(s + at, at < seen ? first_lanes(seen - at, load(s + at), splat(-kInfinity))
                                : splat(-kInfinity));
      }
    }
    tops[row] = max_of(max(max(load(s), load(s + 16)), max(load(s + 32), load(s + 48))));
    if (tops[row] > query.reference + kHeadroom) move_reference(fold, first + row, tops[row]);
    worth[row] = tops[row] - query.reference;
  }
  F inverse[kBlockPages], totals[Rows];
  ROWMILL_UNROLL for (int page = 0; page < kBlockPages; ++page) {
    inverse[page] = load(fold.scales(page).inverse_value);
  }
  ROWMILL_UNROLL for (int row = 0; row < Rows; ++row) {
    F mass[kBlockPages];
    ROWMILL_UNROLL for (int page = 0; page < kBlockPages; ++page) {
      const F below = sub(load(scores[row] + page * kLanes), splat(tops[row]));
      mass[page] = A::rounds ? rough_exp2_of(below, kLargestWeight) : exp2_of(below);
      totals[row] =
          page ? mul_add(mass[page], inverse[page], totals[row]) : mul(mass[page], inverse[page]);
      if (page % 2) {
        A::put(weights[row] + (page - 1) * kLanes / A::per_word, mass[page - 1], mass[page]);
      }
    }
  }
  store(worth, exp2_of(first_lanes(Rows, load(worth), splat(0))));
  ROWMILL_UNROLL for (int row = 0; row < Rows; ++row) {
    float* total = fold.totals + (first + row) * kLanes;
    store(total, mul_add(totals[row], splat(worth[row]), load(total)));
  }
}

template <class A, int Rows, int Panels>
ROWMILL_INLINE void mix(Fold<A>& fold, int first, int column, Word (*weights)[kBlockKeys],
                        const float* worth) {
  constexpr int kSteps = kLanes / A::per_word;
  Tile<A, Rows, Panels> tile;
  const size_t width = fold.layout.width;
  int page = 0;
  do {
    const Word* values =
        reinterpret_cast<const Word*>(fold.heads[page] + fold.layout.values) + column;
    for (int step = 0; step < kSteps; ++step, values += width) {
      typename A::Right right[Panels];
      ROWMILL_UNROLL for (int panel = 0; panel < Panels; ++panel) {
        right[panel] = A::right(values + panel * kLanes);
      }
      tile.step(weights[0] + page * kSteps + step, kBlockKeys, right);
    }
  } while (++page < fold.pages);
  float* output = fold.outputs + first * fold.padded + column;
  const size_t stride = fold.padded;
  ROWMILL_UNROLL for (int row = 0; row < Rows; ++row, output += stride) {
    ROWMILL_UNROLL for (int panel = 0; panel < Panels; ++panel) {
      float* sum = output + panel * kLanes;
      store(sum, mul_add(A::result(tile.sums[row][panel]), splat(worth[row]), load(sum)));
    }
  }
}

// Fetches the next share of the block that comes after this one.
template <class A>
ROWMILL_INLINE void fetch_ahead(Fold<A>& fold) {
  const uintptr_t end = fold.layout.scales + sizeof(TokenScales);
  const uintptr_t from = fold.ahead_done;
  const uintptr_t to = from + fold.ahead_pace < end ? from + fold.ahead_pace : end;
  for (const uintptr_t head : fold.ahead) {
    if (head) {
      for (uintptr_t at = from; at < to; at += 64) prefetch<Level::second>(head + at);
    }
  }
  fold.ahead_done = to;
}

template <class A, int Rows>
ROWMILL_APART void fold_tile(Fold<A>& fold, int first) {
  alignas(64) float scores[Rows][kBlockKeys];
  alignas(64) Word weights[Rows][kBlockKeys];
  alignas(64) float worth[kLanes];
  fetch_ahead(fold);
  score<A, Rows>(fold, first, scores);
  fetch_ahead(fold);
  weigh<A, Rows>(fold, first, scores, weights, worth);
  fetch_ahead(fold);
  int column = 0;
  for (; column + kTilePanels * kLanes <= fold.layout.width; column += kTilePanels * kLanes) {
    mix<A, Rows, kTilePanels>(fold, first, column, weights, worth);
  }
  if constexpr (kTilePanels > 1) {
    for (; column < fold.layout.width; column += kLanes) {
      mix<A, Rows, 1>(fold, first, column, weights, worth);
    }
  }
}

// Queries `first` to `stop` see the same pages in the block at `start`.
struct Run {
  int start, first, stop, pages;
};

// The run after `run`: later queries in the same block, else the next block. Empty at the end.
inline Run next_run(const QueryState* queries, int count, int last_position, Run run) {
  int first = run.stop;
  while (first == count || queries[first].token->position < run.start) {
    if (first < count) {
      ++first;
    } else if ((run.start += kBlockKeys) <= last_position) {
      first = 0;
    } else {
      return {};
    }
  }
  const int32_t* pages = queries[first].token->table + run.start / kLanes;
  int stop = first, farthest = 0;
  for (; stop < count && queries[stop].token->position >= run.start; ++stop) {
    const Token& token = *queries[stop].token;
    const int32_t* own = token.table + run.start / kLanes;
    if (own != pages && memcmp(own, pages, kBlockPages * sizeof(int32_t)) != 0) break;
    farthest = larger(farthest, token.position);
  }
  return {run.start, first, stop, smaller(kBlockPages, (farthest - run.start) / kLanes + 1)};
}

template <class A>
void attend(const Attend& job, int kv_head, int first_query, int count, float* scratch) {
  const Attention& attention = *job.attention;
  const int size = attention.head_size, padded = round_up(size, 32);
  const int sharing = attention.heads / attention.kv_heads;
  const size_t offset = attention.offset + kv_head * attention.head_bytes;
  const auto column = [&](int index) {
    return (kv_head * sharing + (first_query + index) % sharing) * size;
  };
  QueryState queries[kChunkRows];
  Fold<A> fold{HeadLayout<A>(size), padded, queries, reinterpret_cast<Word*>(scratch)};
  fold.outputs = scratch + count * padded;
  fold.totals = fold.outputs + count * padded;
  memset(fold.outputs, 0, count * (padded + kLanes) * sizeof(float));

  int last_position = 0;
  for (int index = 0; index < count; ++index) {
    const Token& token = job.tokens[(first_query + index) / sharing];
    const float scale =
        encode_head<A>(job.qkv + token.row * job.qkv_stride + column(index), size, attention.q_norm,
                       token.rotation, fold.words + index * padded);
    queries[index] = {&token, scale * attention.scale * kLog2E, -kInfinity};
    last_position = larger(last_position, token.position);
  }

  const auto head = [&](const Run& run, int page) {  // past the run's last page, that one again
    const int32_t* table = queries[run.first].token->table + run.start / kLanes;
    return job.pages[table[smaller(page, run.pages - 1)]] + offset;
  };
  for (Run run = next_run(queries, count, last_position, {}); run.pages;) {
    const Run next = next_run(queries, count, last_position, run);
    for (int page = 0; page < kBlockPages; ++page) {
      fold.heads[page] = head(run, page);
      fold.ahead[page] = page < next.pages ? address_of(head(next, page)) : 0;
    }
    const int rows = run.stop - run.first, tiles = divide_up(rows, kTileRows);
    fold.start = run.start;
    fold.pages = run.pages;
    fold.ahead_done = 0;
    fold.ahead_pace = round_up(divide_up(static_cast<int>(attention.head_bytes), 3 * tiles), 64);
    const int height = rows / tiles, taller = rows % tiles;
    for (int tile = 0, first = run.first; tile < tiles; first += height + (tile++ < taller)) {
      with_constant<kTileRows>(height + (tile < taller), [&](auto rows_here) {
        fold_tile<A, decltype(rows_here)::value>(fold, first);
      });
    }
    run = next;
  }

  for (int index = 0; index < count; ++index) {
    const float factor = 1 / sum_of(load(fold.totals + index * kLanes));
    const float* sums = fold.outputs + index * padded;
    float* out = job.out + (first_query + index) / sharing * job.out_stride + column(index);
    for (int at = 0; at < size; ++at) out[at] = sums[at] * factor;
  }
}

}  // namespace
}  // namespace rowmill
