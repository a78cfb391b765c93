// A model's linear layers over one step's rows, each row with its own adapter.
#pragma once

#include <span>
#include <vector>

#include "buffer.h"
#include "low_rank.h"
#include "pages.h"
#include "thread_pool.h"

namespace tokenwire {

// Calls body(row) for every row, on the pool's threads.
template <class Body>
void for_rows(ThreadPool& pool, int rows, Body body) {
  constexpr int kRowsPerTask = 8;
  pool.run(ceil_div(rows, kRowsPerTask), [&](int task, int) {
    for (int row = task * kRowsPerTask; row < std::min(rows, (task + 1) * kRowsPerTask); ++row) body(row);
  });
}

// Consecutive rows that go through the same matrix of a stack of experts. A plain layer is a stack of one.
struct RowGroup {
  int first, count, expert;
};

class Linears {
 public:
  // A linear layer, or kNoLinear, and where its output goes.
  struct Target {
    int linear;
    Rows out;
  };

  Linears(const Matrix* matrices, ThreadPool& pool) : matrices_(matrices), pool_(pool) {}

  // With its padding.
  int outputs(int linear) const { return linear == kNoLinear ? 0 : matrices_[linear].outputs; }

  int rows() const { return rows_; }

  // For experts, which take no adapters.
  void set_groups(std::span<const RowGroup> groups) {
    groups_.assign(groups.begin(), groups.end());
    rows_ = groups.back().first + groups.back().count;
  }

  void set_rows(std::span<const Row> rows, int max_rank) {
    rows_ = int(rows.size());
    groups_ = {{0, rows_, 0}};
    rank_stride_ = round_up(max_rank, kPanel);
    segments_.clear();
    for (int row = 0; row < rows_; ++row) {
      const LowRank* adapter = rows[row].adapter;
      if (!adapter) continue;
      if (!row || rows[row - 1].adapter != adapter || segments_.back().count == kSegmentRows) {
        segments_.push_back({adapter, row, 0});
      }
      ++segments_.back().count;
    }
  }

  // Projects x by several layers, in one round of the pool.
  void project(Rows x, std::initializer_list<Target> targets) {
    int linears[kMostSharingAnInput], count = 0, strips = 0;
    Rows outs[kMostSharingAnInput];
    for (const Target& target : targets) {
      if (target.linear == kNoLinear) continue;
      strips += outputs(target.linear) / kStrip;
      outs[count] = target.out;
      linears[count++] = target.linear;
    }
    set_input(x, {linears, size_t(count)});
    pool_.run(int(groups_.size()) * strips, [&](int task, int) {
      const RowGroup group = groups_[task / strips];
      int slot = 0, strip = task % strips;
      while (strip >= strip_count(matrices_[linears[slot]])) strip -= strip_count(matrices_[linears[slot++]]);
      project_strip(slot, group, strip, outs[slot].from(group.first, strip * kStrip));
    });
  }

  // Projects x by the first layer, and calls finish(group, strip, outputs) while those are in the CPU's cache.
  // `finish` may ask `project_strip` for the other layers.
  template <class Finish>
  void project_strips(Rows x, std::span<const int> linears, Finish finish) {
    set_input(x, linears);
    const Rows scratch = scratch_.shape(pool_.size(), rows_ * kStrip);
    const int strips = outputs(linears[0]) / kStrip;
    pool_.run(int(groups_.size()) * strips, [&](int task, int thread) {
      const Rows out{scratch[thread], kStrip};
      project_strip(0, groups_[task / strips], task % strips, out);
      finish(groups_[task / strips], task % strips, out);
    });
  }

  // One strip of the layer at index `slot` among those that share the current input.
  void project_strip(int slot, RowGroup group, int strip, Rows out) const {
    linear(matrices_[current_[slot] + group.expert], strip, inputs_.from(group.first), group.count, out);
    for (const LoraSegment& segment : segments_) {
      const LowRank& update = segment.adapter[current_[slot]];
      if (!update.down.weights) continue;
      project_up(update, strip, reduced_.from(segment.first, slot * rank_stride_), segment.count,
                 out.from(segment.first));
    }
  }

 private:
  static constexpr int kSegmentRows = 4 * kTileRows;
  static constexpr int kMostSharingAnInput = 4;  // in a gated delta layer

  // Consecutive rows with one adapter.
  struct LoraSegment {
    const LowRank* adapter;
    int first, count;
  };

  // Readies x for these layers: padded with zeros, in the forms that they take, and at each adapter's rank.
  void set_input(Rows x, std::span<const int> linears) {
    current_ = linears;
    const int count = int(linears.size()), depth = matrices_[linears[0]].depth, padded = round_up(depth, kDepthStep);
    bool bfloat16 = false;
    int block = 0;  // layers that share an input are never quantized in two ways
    for (const int linear : linears) {
      bfloat16 |= takes_bfloat16(matrices_[linear]);
      if (matrices_[linear].integer_products) block = input_block(matrices_[linear].format);
    }
    inputs_ = {x, bfloat16 ? bfloat16s_.shape(rows_, padded / 2) : Rows{},
               block ? int16s_.shape(rows_, padded / 2) : Rows{}, scales_.shape(rows_, padded / kDepthStep)};
    if (bfloat16 || block || padded != depth) {
      for_rows(pool_, rows_, [&](int row) {
        std::fill(x[row] + depth, x[row] + padded, 0.0f);
        if (bfloat16) BFloat16Dot::convert(x[row], depth, inputs_.bfloat16s[row]);
        if (block) Int16Dot::convert(x[row], depth, block, inputs_.int16s[row], inputs_.scales[row]);
      });
    }
    reduced_ = reduced_buffer_.shape(rows_, count * rank_stride_);
    pool_.run(int(segments_.size()) * count, [&](int task, int) {
      const LoraSegment& segment = segments_[task / count];
      project_down(segment.adapter[linears[task % count]], x.from(segment.first), segment.count,
                   reduced_.from(segment.first, task % count * rank_stride_));
    });
  }

  const Matrix* const matrices_;
  ThreadPool& pool_;
  int rows_ = 0, rank_stride_ = 0;
  std::vector<RowGroup> groups_;
  std::vector<LoraSegment> segments_;
  std::span<const int> current_;  // the layers that share `inputs_`; valid during a projection
  Inputs inputs_{};
  Rows reduced_{};  // adapters' inputs at their rank, side by side for those layers
  Buffer bfloat16s_, int16s_, scales_, reduced_buffer_, scratch_;
};

}  // namespace tokenwire
