// Attention over the paged cache.
//
// Positions are cut into fixed segments. Each segment is summed alone, and the sums are merged in order, so
// the result is the same whether one thread does all the segments or many threads share them.
#pragma once

#include <limits>

#include "linear/tile.h"
#include "pages.h"
#include "simd/elementwise.h"

namespace tokenwire {

constexpr int kSegment = 256;
// Rows of one sequence that are attended together, and so read each page once.
constexpr int kAttentionRows = 24;

// Consecutive rows of one sequence, and the queries of the heads that share one kv head.
//
// A query's sums over some positions are a row of floats: its weighted values, then the largest score,
// then the total of the weights, which are relative to that score.
template <class T>
class Attention {
 public:
  static size_t sums_stride(const AttentionSpec& spec) { return padded_head_size(spec.head_size) + 16; }
  static size_t scratch_floats(const AttentionSpec& spec) {
    return kAttentionRows * (spec.heads / spec.kv_heads) * (3 * sums_stride(spec) + kScoreStride) +
           spec.head_size * kScoreStep;
  }

  // `heads` is [row][head of the group][head size]. The results will replace the queries there.
  Attention(const AttentionSpec& spec, Cache cache, int kv_head, const Row* rows, int row_count, Rows heads,
            float* scratch)
      : spec_(spec),
        pages_(cache, spec, kv_head),
        sinks_(spec.sinks ? spec.sinks + kv_head * (spec.heads / spec.kv_heads) : nullptr),
        rows_(rows),
        group_(spec.heads / spec.kv_heads),
        count_(row_count * group_),
        width_(padded_head_size(spec.head_size)),
        first_(first_visible(rows[0].position)),
        last_(last_visible(rows[row_count - 1])),
        heads_(heads),
        queries_{scratch, sums_stride(spec)},
        merged_(queries_.from(count_)),
        latest_(merged_.from(count_)),
        scores_{latest_[count_], kScoreStride} {}

  int first_segment() const { return first_ / kSegment; }
  int segment_count() const { return last_ / kSegment - first_segment() + 1; }

  void run() const {
    finish([&](int index) {
      sum_segment(index, latest_);
      return latest_;
    });
  }

  // Fills a row of `sums` for each query.
  void sum_segment(int index, Rows sums) const {
    const int base = (first_segment() + index) * kSegment;
    const int start = std::max(first_, base), end = std::min(last_ + 1, base + kSegment);
    for (int query = 0; query < count_; ++query) {
      const float* const from = head(query);
      float* const to = queries_[query];
      for (int i = 0, size = spec_.head_size; i < size; ++i) to[i] = from[i] * spec_.scale;
      if constexpr (kInPairs) BFloat16Dot::convert(to, spec_.head_size, to);
    }
    // From here on, positions count from the segment's start.
    const int32_t* blocks = rows_[0].blocks[spec_.pool] + base / kBlockTokens;
    const int from = (start - base) / kScoreStep * kScoreStep, to = round_up(end - base, kLanes);
    count_ > kMostStreamedQueries && !kInPairs ? score_widened(blocks, from, to) : score(blocks, from, to);
    for (int query = 0; query < count_; ++query) {
      const Row& row = rows_[query / group_];
      weigh(scores_[query], from, to, first_visible(row.position) - base, last_visible(row) + 1 - base,
            sums[query] + width_);
      if constexpr (kInPairs) BFloat16Dot::convert(scores_[query] + from, to - from, scores_[query] + from / 2);
    }
    mix(blocks, start - base, end - base, sums);
  }

  // Merges `sums_of(index)` over the segments, and writes the results.
  template <class Sums>
  void finish(Sums sums_of) const {
    for (int index = 0; index < segment_count(); ++index) {
      const Rows sums = sums_of(index);
      for (int query = 0; query < count_; ++query) {
        if (index) merge(sums[query], merged_[query]);
        else std::copy_n(sums[query], width_ + 2, merged_[query]);
      }
    }
    for (int query = 0; query < count_; ++query) {
      const float* const from = merged_[query];
      // A sink is one more score, whose value is zero.
      const float sunk = sinks_ ? std::exp(sinks_[query % group_] - from[width_]) : 0;
      const float scale = 1 / (from[width_ + 1] + sunk);
      float* const to = head(query);
      for (int i = 0, size = spec_.head_size; i < size; ++i) to[i] = from[i] * scale;
    }
  }

 private:
  static constexpr int kScoreStep = 4 * kLanes;  // the most positions that a tile covers
  // The extra cache line keeps rows from falling into the same cache sets.
  static constexpr size_t kScoreStride = kSegment + 16;
  static constexpr int kMostStreamedQueries = 2 * kTileRows;
  static constexpr int kParts = Pages<T>::kParts;
  // On a CPU with a bfloat16 dot product, queries and weights are rounded to bfloat16, as in transformers.
  static constexpr bool kInPairs = kHasBFloat16Dot && std::is_same_v<T, BFloat16>;
  using Dot = std::conditional_t<kInPairs, BFloat16Dot, Float32Dot>;
  static constexpr int kDepth = Dot::kDepthPerWord;
  // The peak of a segment that a query cannot see. Its sums are 0, and merging them changes no bit.
  static constexpr float kNoPeak = std::numeric_limits<float>::lowest();

  float* head(int query) const { return heads_[query / group_] + query % group_ * spec_.head_size; }
  int last_visible(const Row& row) const { return row.position + row.ahead[spec_.window != 0]; }
  int first_visible(int position) const { return spec_.window ? std::max(0, position - spec_.window + 1) : 0; }

  void score(const int32_t* blocks, int from, int to) const {
    const int steps = spec_.head_size / kParts;
    for (int chunk = from; chunk < to; chunk += kScoreStep) {
      const int chunk_end = std::min(chunk + kScoreStep, to);
      for_row_tiles(count_, [&](size_t query, auto count) {
        constexpr int kVectors = tile_vectors(count);
        for (int start = chunk; start < chunk_end; start += kVectors * kLanes) {
          const T *keys[kVectors], *next_keys[kVectors], *values[kVectors];
          for (int v = 0; v < kVectors; ++v) {
            // Past the end, the last vector is read again. `weigh` masks it, along with any stale lanes.
            const int position = std::min(start + v * kLanes, to - kLanes);
            keys[v] = pages_.key(blocks, position);
            next_keys[v] = pages_.key(blocks, std::min(position + kScoreStep, to - kLanes));
            values[v] = keys[v] + spec_.head_size * kBlockTokens;
          }
          const auto multiply = [&](auto prefetches) TW_LAMBDA_INLINE {
            const auto weights = [&](size_t step, int part, Bits* w) TW_LAMBDA_INLINE {
              TW_UNROLL for (int v = 0; v < kVectors; ++v) {
                // Pages lie far apart, where the hardware cannot guess the next.
                if (prefetches && !part && v * kLanes % kBlockTokens == 0) {
                  __builtin_prefetch(next_keys[v] + step * kParts * kBlockTokens);
                  __builtin_prefetch(values[v] + step * kParts * kBlockTokens, 0, 2);
                }
                w[v] = kInPairs ? read<Bits>(keys[v] + step * kParts * kBlockTokens)
                                : Bits(Pages<T>::read_keys(keys[v], step, part));
              }
            };
            multiply_tile<decltype(count)::value, kVectors, kParts / kDepth, Dot>(queries_.from(query), steps, weights,
                                                                                  scores_.from(query, start));
          };
          query ? multiply(std::false_type{}) : multiply(std::true_type{});
        }
      });
    }
  }

  // With many queries, keys are widened once and then read from the first-level cache.
  void score_widened(const int32_t* blocks, int from, int to) const {
    constexpr int kVectors = tile_vectors(kTileRows);
    const int size = spec_.head_size;
    float* const widened = scores_[count_];
    for (int start = from; start < to; start += kVectors * kLanes) {
      for (int v = 0; v < kVectors; ++v) {
        const int position = std::min(start + v * kLanes, to - kLanes);
        const T* const key = pages_.key(blocks, position);
        const T* const next = pages_.key(blocks, std::min(position + kVectors * kLanes, to - kLanes));
        for (int step = 0; step < size / kParts; ++step) {
          __builtin_prefetch((v % 2 ? key + size * kBlockTokens : next) + step * kParts * kBlockTokens, 0, 2);
          TW_UNROLL for (int part = 0; part < kParts; ++part) {
            store(widened + ((step * kParts + part) * kVectors + v) * kLanes, Pages<T>::read_keys(key, step, part));
          }
        }
      }
      const auto weights = [&](size_t step, int, Bits* w) TW_LAMBDA_INLINE {
        TW_UNROLL for (int v = 0; v < kVectors; ++v) w[v] = read<Bits>(widened + (step * kVectors + v) * kLanes);
      };
      for_row_tiles(count_, [&](size_t query, auto count) TW_LAMBDA_INLINE {
        multiply_tile<count, kVectors, 1>(queries_.from(query), size, weights, scores_.from(query, start));
      });
    }
  }

  // Turns scores[from, to) into weights, zero outside [start, end), and writes their peak and total. `from`
  // is a multiple of the lane count, so a position always falls in the same lane whatever its neighbours are.
  void weigh(float* scores, int from, int to, int start, int end, float* peak_and_total) const {
    if (const float cap = spec_.softcap) {
      for (int i = from; i < to; i += kLanes) store(scores + i, softcap(load(scores + i), cap));
    }
    constexpr float kMasked = -std::numeric_limits<float>::infinity();
    std::fill(scores + from, scores + std::clamp(start, from, to), kMasked);
    std::fill(scores + std::clamp(end, from, to), scores + to, kMasked);

    Vec peaks = splat(kNoPeak), totals{};
    for (int i = from; i < to; i += kLanes) peaks = larger(load(scores + i), peaks);
    const float peak = largest_lane(peaks);
    for (int i = from; i < to; i += kLanes) {
      const Vec weights = exp_of_small(load(scores + i) - peak);
      store(scores + i, weights);
      totals += weights;
    }
    peak_and_total[0] = peak;
    peak_and_total[1] = sum_lanes(totals);
  }

  // Reads written slots only. A position that a row cannot see has weight 0, which changes no sum.
  void mix(const int32_t* blocks, int start, int end, Rows sums) const {
    const T* values[kSegment];
    // A pair starts at an even position whatever the batch. If half of it is outside, that has weight 0 too.
    const int first = start / kDepth, steps = ceil_div(end, kDepth) - first;
    for (int i = 0; i < steps * kDepth; ++i) {
      values[i] = pages_.value(blocks, kInPairs ? std::clamp(first * kDepth + i, start, end - 1) : first + i);
    }
    for_row_tiles(count_, [&](size_t query, auto count) {
      const auto mix_columns = [&]<int V>(size_t column) TW_LAMBDA_INLINE {
        const auto weights = [&](size_t step, int, Bits* w) TW_LAMBDA_INLINE {
          TW_UNROLL for (int v = 0; v < V; ++v) {
            w[v] = kInPairs ? Pages<T>::read_value_pair(values[2 * step] + column, values[2 * step + 1] + column, v)
                            : Bits(Pages<T>::read_value(values[step] + column, v));
          }
        };
        multiply_tile<decltype(count)::value, V, 1, Dot>(scores_.from(query, first), steps, weights,
                                                         sums.from(query, column));
      };
      constexpr int kVectors = tile_vectors(count);
      int column = 0;
      for (; column + kVectors * kLanes <= width_; column += kVectors * kLanes) {
        mix_columns.template operator()<kVectors>(column);
      }
      if (kVectors > 2 && column < width_) mix_columns.template operator()<2>(column);
    });
  }

  void merge(const float* sums, float* into) const {
    const float peak = std::max(sums[width_], into[width_]);
    const Vec factors = exp_of_small(Vec{sums[width_] - peak, into[width_] - peak});
    for (int i = 0; i < width_; i += kLanes) store(into + i, load(sums + i) * factors[0] + load(into + i) * factors[1]);
    into[width_] = peak;
    into[width_ + 1] = sums[width_ + 1] * factors[0] + into[width_ + 1] * factors[1];
  }

  const AttentionSpec& spec_;
  const Pages<T> pages_;
  const float* const sinks_;
  const Row* const rows_;
  const int group_, count_, width_;
  const int first_, last_;  // the positions that any of the rows can see
  const Rows heads_, queries_, merged_, latest_, scores_;
};

}  // namespace tokenwire
