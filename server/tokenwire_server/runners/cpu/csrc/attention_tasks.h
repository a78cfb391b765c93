// Shares one layer's attention among the threads.
#pragma once

#include <span>

#include "attention.h"
#include "simd/buffer.h"
#include "thread_pool.h"

namespace tokenwire {

class AttentionTasks {
 public:
  explicit AttentionTasks(ThreadPool& pool) : pool_(pool) {}

  // The results replace the queries.
  template <class T>
  void run(const AttentionSpec& spec, Cache cache, std::span<const Row> rows, Rows queries) {
    const int tasks = find_runs(rows) * spec.kv_heads, group = spec.heads / spec.kv_heads;
    const Rows scratch = scratch_.shape(pool_.size(), Attention<T>::scratch_floats(spec));
    // Tasks are in order of rows, so that a thread gets the queries that it has just made.
    const auto attention = [&](int task, int thread) {
      const int run = task / spec.kv_heads, kv_head = task % spec.kv_heads, first = runs_[run];
      return Attention<T>(spec, cache, kv_head, &rows[first], runs_[run + 1] - first,
                          queries.from(first, kv_head * group * spec.head_size), scratch[thread]);
    };
    int segments = 1;  // the most that a run has
    for (int task = 0; task < tasks; task += spec.kv_heads) {
      segments = std::max(segments, attention(task, 0).segment_count());
    }
    const size_t sums_rows = segments * rows.size() * spec.heads, sums_stride = Attention<T>::sums_stride(spec);
    if (segments == 1 || pool_.size() == 1 || tasks >= kTasksPerThread * pool_.size() ||
        sums_rows * sums_stride * sizeof(float) > kMostSumsBytes) {
      return pool_.run(tasks, [&](int task, int thread) { attention(task, thread).run(); });
    }
    // With so few runs threads would be idle, so each segment becomes a task.
    const Rows sums = sums_.shape(sums_rows, sums_stride);  // [segment][kv head][row][head of the group]
    const auto sums_of = [&](int task, int segment) {
      const size_t rows_before = (size_t(segment) * spec.kv_heads + task % spec.kv_heads) * rows.size();
      return sums.from((rows_before + runs_[task / spec.kv_heads]) * group);
    };
    pool_.run(tasks * segments, [&](int part, int thread) {
      const int task = part / segments, segment = part % segments;
      const Attention<T> whole = attention(task, thread);
      if (segment < whole.segment_count()) whole.sum_segment(segment, sums_of(task, segment));
    });
    pool_.run(tasks, [&](int task, int thread) {
      attention(task, thread).finish([&](int segment) { return sums_of(task, segment); });
    });
  }

 private:
  static constexpr int kTasksPerThread = 4;
  static constexpr size_t kMostSumsBytes = 32 << 20;

  int find_runs(std::span<const Row> rows) {
    runs_.clear();
    for (int row = 0; row < int(rows.size()); ++row) {
      if (!row || rows[row].blocks[0] != rows[row - 1].blocks[0] || row - runs_.back() == kAttentionRows) {
        runs_.push_back(row);
      }
    }
    runs_.push_back(int(rows.size()));
    return int(runs_.size()) - 1;
  }

  ThreadPool& pool_;
  std::vector<int> runs_;  // where each run of rows that attend together starts
  Buffer scratch_, sums_;
};

}  // namespace tokenwire
