// One block of 64 positions, folded into the running softmax of the queries that see it.
//
// Lanes are keys. Each value's scale is folded into its score as a logarithm: the product with the
// values is then all integers, and a weight is rounded relative to the largest contribution of its
// block.
#pragma once

#include "kernels/heads.h"

namespace rowmill {
namespace {

constexpr int kBlockKeys = kBlockPages * kLanes;
// A query's sums are relative to 2^reference, which moves only when a block outgrows it this much.
constexpr float kHeadroom = 24;

struct QueryState {
  const int32_t* table;
  int earliest, latest;  // of the positions that it sees
  float scale;           // turns a dot product into a score in powers of 2
  float reference;
  int32_t start;  // of its dot products

  bool sees(int block_start) const {
    return latest >= block_start && earliest < block_start + kBlockKeys;
  }
};

// Each stage runs over this many tiles before the next, so that no stage waits on another's
// latency.
constexpr int kStageTiles = 3;
constexpr int kStageRows = kStageTiles * kTileRows;

template <class A>
struct Fold {
  static constexpr int kWeightWords = kBlockKeys / A::per_word;

  explicit Fold(int head_size) : layout(head_size), padded(round_up(head_size, 32)) {}

  alignas(64) float scores[kStageRows][kBlockKeys];
  alignas(64) Word weights[kStageRows][kWeightWords];
  alignas(64) float sums[kStageRows][kLanes];  // of the weights, without the values' scales
  alignas(64) float tops[kStageRows];
  alignas(64) float worth[round_up(kStageRows, kLanes)] = {};  // of a row's top, in its reference
  QueryState queries[kChunkRows];
  HeadLayout<A> layout;
  int padded;      // head size
  Word* words;     // [queries][padded / per_word]
  float* outputs;  // [queries][padded]
  float* totals;   // [queries][kLanes]
  const char* heads[kBlockPages];
  int start;  // position of the block
  int pages;  // of the block, that some query sees
  int first;  // query of the stage
  float cap;  // in powers of 2, or 0

  const TokenScales& scales(int page) const {
    return *reinterpret_cast<const TokenScales*>(heads[page] + layout.scales);
  }
};

// A tile's two products step through a block in the time that fetches a page of the next one.
constexpr int kFetchPace = 64 * kTilePanels / kBlockPages;

template <class A, int Rows, bool Fetches>
ROWMILL_APART void score(Fold<A>& fold, int first, uintptr_t ahead) {
  constexpr int kTurns = 4;  // steps in a turn of the loop
  const size_t steps = fold.layout.key_steps, stride = fold.padded / A::per_word;
  const Word* query = fold.words + (fold.first + first) * stride;
  int page = 0;
  do {
    Tile<A, Rows, kTilePanels> tile;
    ROWMILL_UNROLL for (int row = 0; row < Rows; ++row) {
      ROWMILL_UNROLL for (int panel = 0; panel < kTilePanels; ++panel) {
        tile.sums[row][panel] = A::first_sums(fold.queries[fold.first + first + row].start);
      }
    }
    const Word* keys[kTilePanels];
    ROWMILL_UNROLL for (int panel = 0; panel < kTilePanels; ++panel) {
      keys[panel] = reinterpret_cast<const Word*>(fold.heads[page + panel]);
    }
    size_t step = 0;
    do {
      ROWMILL_UNROLL for (int turn = 0; turn < kTurns; ++turn) {
        typename A::Right right[kTilePanels];
        ROWMILL_UNROLL for (int panel = 0; panel < kTilePanels; ++panel) {
          right[panel] = A::right(keys[panel] + turn * kLanes);
        }
        if constexpr (Fetches) prefetch<Level::second>(ahead + turn * kFetchPace);
        tile.step(query + step + turn, stride, right);
      }
      ROWMILL_UNROLL for (int panel = 0; panel < kTilePanels; ++panel) keys[panel] +=
          kTurns * kLanes;
      ahead += kTurns * kFetchPace;
    } while ((step += kTurns) < steps);
    ROWMILL_UNROLL for (int row = 0; row < Rows; ++row) {
      const F scale = splat(fold.queries[fold.first + first + row].scale);
      ROWMILL_UNROLL for (int panel = 0; panel < kTilePanels; ++panel) {
        const TokenScales& scales = fold.scales(page + panel);
        const F dots = mul(A::result(tile.sums[row][panel]), load(scales.key));
        store(fold.scores[first + row] + (page + panel) * kLanes,
              mul_add(dots, scale, load(scales.log2_value)));
      }
    }
  } while (kTilePanels < kBlockPages && (page += kTilePanels) < fold.pages);
}

template <class A>
ROWMILL_APART void move_reference(Fold<A>& fold, int index, float to) {
  const float from = fold.queries[index].reference;
  fold.queries[index].reference = to;
  if (from == -kInfinity) return;  // nothing has been summed yet
  const F factor = exp2_of(splat(from - to));
  float* output = fold.outputs + index * fold.padded;
  for (int at = 0; at < fold.padded; at += kLanes) {
    store(output + at, mul(load(output + at), factor));
  }
  store(fold.totals + index * kLanes, mul(load(fold.totals + index * kLanes), factor));
}

// The cap is on the scores alone, so the values' scales come out and go back in.
template <class A>
ROWMILL_APART void cap_scores(Fold<A>& fold, int rows) {
  for (int page = 0; page < fold.pages; ++page) {
    const F log2_value = load(fold.scales(page).log2_value);
    for (int row = 0; row < rows; ++row) {
      float* s = fold.scores[row] + page * kLanes;
      store(s, add(soft_cap(sub(load(s), log2_value), fold.cap), log2_value));
    }
  }
}

// Turns scores into weights relative to their row's largest, and says what that one is worth.
template <class A>
ROWMILL_APART void weigh(Fold<A>& fold, int rows) {
  const QueryState* queries = fold.queries + fold.first;
  for (int row = 0; row < rows; ++row) {
    float* s = fold.scores[row];
    if (const int seen = queries[row].latest + 1 - fold.start; seen < kBlockKeys) {
      ROWMILL_UNROLL for (int at = 0; at < kBlockKeys; at += kLanes) {
        const int lanes = smaller(larger(seen - at, 0), kLanes);
        store(s + at, first_lanes(lanes, load(s + at), splat(-kInfinity)));
      }
    }
    if (const int behind = queries[row].earliest - fold.start; behind > 0) {
      for (int at = 0; at < behind; at += kLanes) {
        store(s + at, first_lanes(smaller(behind - at, kLanes), splat(-kInfinity), load(s + at)));
      }
    }
    fold.tops[row] = max_of(max(max(load(s), load(s + 16)), max(load(s + 32), load(s + 48))));
  }
  F inverse[kBlockPages];
  ROWMILL_UNROLL for (int page = 0; page < kBlockPages; ++page) {
    inverse[page] = load(fold.scales(page).inverse_value);
  }
  bool outgrown = false;
  for (int row = 0; row < rows; ++row) {
    fold.worth[row] = fold.tops[row] - queries[row].reference;
    outgrown |= fold.worth[row] > kHeadroom;
    const F top = splat(fold.tops[row]);
    F mass[kBlockPages], sum;
    ROWMILL_UNROLL for (int page = 0; page < kBlockPages; ++page) {
      const F below = sub(load(fold.scores[row] + page * kLanes), top);
      mass[page] = A::weight(below);
      sum = page ? mul_add(mass[page], inverse[page], sum) : mul(mass[page], inverse[page]);
    }
    A::put_weights(fold.weights[row], mass);
    store(fold.sums[row], sum);
  }
  for (int row = 0; outgrown && row < rows; ++row) {
    if (fold.worth[row] > kHeadroom) {
      move_reference(fold, fold.first + row, fold.tops[row]);
      fold.worth[row] = 0;
    }
  }
  for (int row = 0; row < rows; row += kLanes)
    store(fold.worth + row, exp2_of(load(fold.worth + row)));
}

template <class A, int Rows, int Panels, bool Fetches>
ROWMILL_APART void mix_columns(Fold<A>& fold, int first, int column, uintptr_t ahead) {
  constexpr size_t kSteps = kLanes / A::per_word, kPace = kFetchPace * Panels / kTilePanels;
  Tile<typename A::Mixing, Rows, Panels> tile;
  const size_t width = fold.layout.width, offset = fold.layout.values + column * sizeof(Word);
  const Word* weights = fold.weights[first];
  const char* const* head = fold.heads;
  const char* const* const end = head + fold.pages;
  do {
    const Word* values = reinterpret_cast<const Word*>(*head + offset);
    ROWMILL_UNROLL for (size_t step = 0; step < kSteps; ++step, values += width) {
      typename A::Right right[Panels];
      ROWMILL_UNROLL for (int panel = 0; panel < Panels; ++panel) {
        right[panel] = A::right(values + panel * kLanes);
      }
      if constexpr (Fetches) prefetch<Level::second>(ahead + step * kPace);
      tile.step(weights + step, Fold<A>::kWeightWords, right);
    }
    weights += kSteps;
    ahead += kSteps * kPace;
  } while (++head != end);
  const size_t stride = fold.padded;
  float* output = fold.outputs + (fold.first + first) * stride + column;
  ROWMILL_UNROLL for (int row = 0; row < Rows; ++row, output += stride) {
    const F worth = splat(fold.worth[first + row]);
    ROWMILL_UNROLL for (int panel = 0; panel < Panels; ++panel) {
      float* sum = output + panel * kLanes;
      store(sum, mul_add(A::result(tile.sums[row][panel]), worth, load(sum)));
    }
  }
}

template <class A, int Rows, bool Fetches>
ROWMILL_INLINE void mix(Fold<A>& fold, int first, uintptr_t ahead) {
  constexpr int kColumnBytes = kLanes / A::per_word * sizeof(Word);
  const int width = fold.layout.width;
  int column = 0;
  for (; column + kTilePanels * kLanes <= width; column += kTilePanels * kLanes) {
    mix_columns<A, Rows, kTilePanels, Fetches>(fold, first, column, ahead + column * kColumnBytes);
  }
  for (; column < width; column += kLanes) {
    mix_columns<A, Rows, 1, Fetches>(fold, first, column, ahead + column * kColumnBytes);
  }
  ROWMILL_UNROLL for (int row = first; row < first + Rows; ++row) {
    float* total = fold.totals + (fold.first + row) * kLanes;
    store(total, mul_add(load(fold.sums[row]), splat(fold.worth[row]), load(total)));
  }
}

// Folds the current block into `rows` queries from `first`, and fetches the pages of `next`.
template <class A>
void fold_block(Fold<A>& fold, int first, int rows, const uintptr_t* next, int next_pages) {
  const int tiles = divide_up(rows, kTileRows), height = rows / tiles, taller = rows % tiles;
  const auto first_of = [&](int tile) { return tile * height + smaller(tile, taller); };
  const auto each_tile = [&](int from, int to, auto body) {
    for (int tile = from; tile < to; ++tile) {
      with_constant<kTileRows>(height + (tile < taller), [&](auto count) {
        const int row = first_of(tile) - first_of(from);
        tile < next_pages ? body(count, Constant<1>{}, row, next[tile])
                          : body(count, Constant<0>{}, row, 0);
      });
    }
  };
  const auto fetch = [&](size_t from, size_t to) {  // of the pages for which there is no tile
    for (int page = tiles; page < next_pages; ++page) {
      for (size_t at = from; at < to; at += 64) prefetch<Level::second>(next[page] + at);
    }
  };
  for (int page = 0; page < next_pages; ++page) {
    for (size_t at = 0; at < sizeof(TokenScales); at += 64) {
      prefetch<Level::second>(next[page] + fold.layout.scales + at);
    }
  }
  for (int from = 0; from < tiles; from += kStageTiles) {
    const int to = smaller(tiles, from + kStageTiles), base = first_of(from);
    fold.first = first + base;
    each_tile(from, to, [&](auto count, auto fetches, int row, uintptr_t ahead) {
      score<A, decltype(count)::value, decltype(fetches)::value>(fold, row, ahead);
    });
    fetch(0, fold.layout.values);
    if (fold.cap != 0) cap_scores(fold, first_of(to) - base);
    weigh(fold, first_of(to) - base);
    each_tile(from, to, [&](auto count, auto fetches, int row, uintptr_t ahead) {
      mix<A, decltype(count)::value, decltype(fetches)::value>(fold, row,
                                                               ahead + fold.layout.values);
    });
    fetch(fold.layout.values, fold.layout.scales);
  }
}

}  // namespace
}  // namespace rowmill
