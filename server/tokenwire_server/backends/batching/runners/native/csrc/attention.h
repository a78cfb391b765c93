// Attention over the paged cache.
//
// The cache is [block][layer][kv head], each a page of keys as [head size][16 tokens] followed by values
// as [16 tokens][head size]. In that order both products are the ordinary tile, and need no shuffles.
#pragma once

#include <limits>

#include "elementwise.h"
#include "matmul.h"

namespace tokenwire {

// A token being computed. The rows of one sequence share `blocks`.
struct Row {
  const int32_t* blocks;
  int position;
  const LowRank* adapter;
};

// Tiles cover up to this many positions at once, so a row of scores is padded to a multiple of it.
constexpr int kScoreStep = 4 * kLanes;
// Rows of one sequence that are attended together, and so read each page once.
constexpr int kAttentionRows = 8;

inline int padded_head_size(const Model& model) { return round_up(model.head_size, kLanes); }
inline size_t page_elements(const Model& model) {
  return size_t(kBlockTokens) * (model.head_size + padded_head_size(model));
}

// One layer's and one kv head's part of the cache.
template <class T>
class Pages {
 public:
  Pages(const Model& model, void* cache, int layer, int kv_head)
      : head_size_(model.head_size),
        value_stride_(padded_head_size(model)),
        block_stride_(page_elements(model) * model.layer_count * model.kv_heads),
        base_(static_cast<T*>(cache) + page_elements(model) * (layer * model.kv_heads + kv_head)) {}

  T* key(const int32_t* blocks, int position) const { return page(blocks, position) + position % kBlockTokens; }

  T* value(const int32_t* blocks, int position) const {
    return page(blocks, position) + head_size_ * kBlockTokens + position % kBlockTokens * value_stride_;
  }

  void write(Row row, const float* new_key, const float* new_value) const {
    T* const to_key = key(row.blocks, row.position);
    T* const to_value = value(row.blocks, row.position);
    for (int i = 0; i < head_size_; ++i) narrow(new_key[i], to_key + i * kBlockTokens);
    for (int i = 0; i < head_size_; ++i) narrow(new_value[i], to_value + i);
  }

  // Pages lie far apart, where the hardware cannot guess the next.
  void prefetch(const T* half_page) const {
    const char* bytes = reinterpret_cast<const char*>(half_page);
    for (size_t at = 0; at < head_size_ * kBlockTokens * sizeof(T); at += 64) __builtin_prefetch(bytes + at);
  }

 private:
  T* page(const int32_t* blocks, int position) const {
    return base_ + blocks[position / kBlockTokens] * block_stride_;
  }

  int head_size_, value_stride_;
  size_t block_stride_;
  T* base_;
};

// Turns scores[from, to) into weights, zero outside [first, last], and returns their sum. `from` is a
// multiple of the lane count, so a position always falls in the same lane whatever its neighbours are.
inline float softmax(const Model& model, float* scores, int from, int to, int first, int last) {
  constexpr float kMasked = -std::numeric_limits<float>::infinity();
  for (int i = from; i < to; i += kLanes) {
    const Vec scaled = load(scores + i) * model.attention_scale;
    store(scores + i, model.attention_softcap ? softcap(scaled, model.attention_softcap) : scaled);
  }
  std::fill(scores + from, scores + first, kMasked);
  std::fill(scores + last + 1, scores + to, kMasked);

  Vec peaks = splat(kMasked);
  for (int i = from; i < to; i += kLanes) peaks = select(load(scores + i) > peaks, load(scores + i), peaks);
  float peak = kMasked;
  for (int lane = 0; lane < kLanes; ++lane) peak = std::max(peak, peaks[lane]);

  Vec sums{};
  for (int i = from; i < to; i += kLanes) {
    const Vec weights = exp(load(scores + i) - peak);
    store(scores + i, weights);
    sums += weights;
  }
  return sum_lanes(sums);
}

// Attends consecutive rows of one sequence, for the heads that share one kv head.
template <class T>
class Attention {
 public:
  static size_t scratch_floats(const Model& model, int context) {
    const size_t per_query = 2 * padded_head_size(model) + score_stride(context) + 1;
    return kAttentionRows * (model.heads / model.kv_heads) * per_query;
  }

  Attention(const Model& model, Pages<T> pages, int window, const Row* rows, int row_count, float* scratch)
      : model_(model),
        pages_(pages),
        window_(window),
        rows_(rows),
        group_(model.heads / model.kv_heads),
        count_(row_count * group_),
        first_(first_visible(rows[0].position)),
        last_(rows[row_count - 1].position),
        queries_{scratch, size_t(padded_head_size(model))},
        mixed_{queries_[count_], queries_.stride},
        scores_{mixed_[count_], score_stride(last_ + 1)},
        totals_(scores_[count_]) {}

  // Replaces the queries in `heads`, [row][head of the group][head size], with their results.
  void run(Rows heads) {
    const int size = model_.head_size;
    const auto head = [&](int query) { return heads[query / group_] + query % group_ * size; };
    for (int query = 0; query < count_; ++query) std::copy_n(head(query), size, queries_[query]);

    const int from = first_ / kScoreStep * kScoreStep, to = round_up(last_ + 1, kLanes);
    score(from, to);
    for (int query = 0; query < count_; ++query) {
      const int position = rows_[query / group_].position;
      totals_[query] = softmax(model_, scores_[query], from, to, first_visible(position), position);
    }
    mix();

    for (int query = 0; query < count_; ++query) {
      const float scale = 1 / totals_[query];
      float* const out = head(query);
      for (int i = 0; i < size; ++i) out[i] = mixed_[query][i] * scale;
    }
  }

 private:
  // The extra cache line keeps rows from falling into the same cache sets.
  static size_t score_stride(int context) { return round_up(context, kScoreStep) + 16; }

  int first_visible(int position) const { return window_ ? std::max(0, position - window_ + 1) : 0; }

  void score(int from, int to) {
    const int32_t* blocks = rows_[0].blocks;
    for (int step = from; step < to; step += kScoreStep) {
      for (int next = step + kScoreStep; next <= last_ && next < step + 2 * kScoreStep; next += kBlockTokens) {
        pages_.prefetch(pages_.key(blocks, next));
      }
      for_row_tiles(count_, [&](size_t query, auto count) {
        constexpr int kVectors = tile_vectors(count);
        for (int start = step; start < std::min(step + kScoreStep, to); start += kVectors * kLanes) {
          // Past the end, the last vector is read again. Softmax masks it, along with any stale lanes.
          const T* keys[kVectors];
          for (int v = 0; v < kVectors; ++v) keys[v] = pages_.key(blocks, std::min(start + v * kLanes, to - kLanes));
          const auto weights = [&](size_t k, Vec* w) TW_LAMBDA_INLINE {
            TW_UNROLL for (int v = 0; v < kVectors; ++v) w[v] = load(keys[v] + k * kBlockTokens);
          };
          tile<count, kVectors>(queries_[query], queries_.stride, model_.head_size, weights,
                                scores_[query] + start, scores_.stride, false);
        }
      });
    }
  }

  // Reads written slots only. A position that a row cannot see has weight 0, which changes no sum.
  void mix() {
    const int32_t* blocks = rows_[0].blocks;
    const int width = mixed_.stride;
    for (int start = first_, end; start <= last_; start = end) {
      end = std::min(round_up(start + 1, kBlockTokens), last_ + 1);
      if (end <= last_) pages_.prefetch(pages_.value(blocks, end));
      const T* values = pages_.value(blocks, start);
      for_row_tiles(count_, [&](size_t query, auto count) {
        const auto mix_columns = [&]<int V>(int column) TW_LAMBDA_INLINE {
          const auto weights = [&](size_t k, Vec* w) TW_LAMBDA_INLINE {
            TW_UNROLL for (int v = 0; v < V; ++v) w[v] = load(values + k * width + column + v * kLanes);
          };
          tile<decltype(count)::value, V>(scores_[query] + start, scores_.stride, end - start, weights,
                                          mixed_[query] + column, width, start != first_);
        };
        constexpr int kVectors = tile_vectors(count);
        int column = 0;
        for (; column + kVectors * kLanes <= width; column += kVectors * kLanes) {
          mix_columns.template operator()<kVectors>(column);
        }
        for (; column < width; column += kLanes) mix_columns.template operator()<1>(column);
      });
    }
  }

  const Model& model_;
  const Pages<T> pages_;
  const int window_;
  const Row* const rows_;
  const int group_, count_;
  const int first_, last_;  // the positions that any of the rows can see
  const Rows queries_, mixed_, scores_;
  float* const totals_;
};

}  // namespace tokenwire
