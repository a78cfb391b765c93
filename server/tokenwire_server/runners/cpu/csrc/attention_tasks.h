// Shares one layer's attention among the threads.
#pragma once

#include <span>

#include "attention.h"
#include "buffer.h"
#include "thread_pool.h"

namespace tokenwire {

class AttentionTasks {
 public:
  AttentionTasks(const Model& model, ThreadPool& pool) : model_(model), pool_(pool) {}

  // Takes all the memory that `run` can need for these rows, or for some of them.
  void reserve(std::span<const Row> rows) {
    int last_position = 0;
    for (const Row& row : rows) last_position = std::max(last_position, row.position);
    most_segments_ = last_position / kSegment + 1;
    runs_.reserve(rows.size() + 1);
    scratch_ = scratch_buffer_.shape(pool_.size(), Attention<float>::scratch_floats(model_));
    const size_t split_rows = most_segments_ > 1 ? std::min(rows.size(), most_split_rows()) : 0;
    sums_ = sums_buffer_.shape(split_rows * model_.heads * most_segments_, Attention<float>::sums_stride(model_));
  }

  // The results replace the queries.
  template <class T>
  void run(int layer, void* cache, std::span<const Row> rows, Rows queries) {
    const int run_count = find_runs(rows), tasks = run_count * model_.kv_heads;
    const int group = model_.heads / model_.kv_heads;
    const auto attention = [&](int task, int thread) {
      const int kv_head = task / run_count, first = runs_[task % run_count], end = runs_[task % run_count + 1];
      return Attention<T>(model_, Pages<T>(model_, cache, layer, kv_head), model_.layers[layer].window, &rows[first],
                          end - first, queries.from(first, kv_head * group * model_.head_size), scratch_[thread]);
    };
    if (most_segments_ == 1 || rows.size() > most_split_rows() || tasks >= kTasksPerThread * pool_.size()) {
      return pool_.run(tasks, [&](int task, int thread) { attention(task, thread).run(); });
    }
    // So few tasks would leave threads idle, so each segment becomes one.
    const auto sums_of = [&](int task, int segment) {
      const size_t rows_before = (size_t(segment) * model_.kv_heads + task / run_count) * rows.size();
      return sums_.from((rows_before + runs_[task % run_count]) * group);
    };
    pool_.run(tasks * most_segments_, [&](int part, int thread) {
      const int task = part / most_segments_, segment = part % most_segments_;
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

  size_t most_split_rows() const {
    const size_t row_bytes = sizeof(float) * Attention<float>::sums_stride(model_) * model_.heads * most_segments_;
    return pool_.size() == 1 ? 0 : kMostSumsBytes / row_bytes;
  }

  int find_runs(std::span<const Row> rows) {
    runs_.clear();
    for (int row = 0; row < int(rows.size()); ++row) {
      if (!row || rows[row].blocks != rows[row - 1].blocks || row - runs_.back() == kAttentionRows) {
        runs_.push_back(row);
      }
    }
    runs_.push_back(int(rows.size()));
    return int(runs_.size()) - 1;
  }

  const Model& model_;
  ThreadPool& pool_;
  std::vector<int> runs_;  // where each run of rows that attend together starts
  int most_segments_ = 0;
  Buffer scratch_buffer_, sums_buffer_;
  Rows scratch_{}, sums_{};  // a row for each thread; [segment][kv head][row][head of the group]
};

}  // namespace tokenwire
