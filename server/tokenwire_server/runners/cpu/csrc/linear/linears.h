// A model's linear layers over one step's rows, each row with its own adapter.
#pragma once

#include <span>
#include <vector>

#include "../pages.h"
#include "../simd/buffer.h"
#include "../thread_pool.h"
#include "low_rank.h"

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
  int first_segment = 0, segment_count = 0;  // its LoRA segments, which Linears works out
};

class Linears {
 public:
  // A linear layer, or kNoLinear, and where its output goes.
  struct Target {
    int linear;
    Rows out;
  };

  Linears(const Matrix* matrices, ThreadPool& pool) : matrices_(matrices), pool_(pool) {}

  // A layer's outputs, with their padding.
  int outputs(int linear) const { return linear == kNoLinear ? 0 : matrices_[linear].outputs; }

  int rows() const { return rows_; }
  int max_rank() const { return max_rank_; }
  const LowRank* adapter(int row) const { return adapters_[row]; }

  // A step's rows, for plain layers. Many rows are cut into groups, which the pool gives to the same threads as
  // it does in `for_rows`, so that activations stay in one core's cache.
  void set_rows(std::span<const Row> rows, int max_rank) {
    const int count = int(rows.size()), parts = std::clamp(count / kLeastGroupRows, 1, pool_.size());
    std::vector<RowGroup> groups;
    for (int part = 0; part < parts; ++part) {
      const int first = count * part / parts;
      groups.push_back({first, count * (part + 1) / parts - first, 0});
    }
    set_groups(groups, max_rank, [&](int row) { return rows[row].adapter; });
  }

  // Rows in consecutive groups. adapter_of(row) gives a row's adapter, or null.
  template <class AdapterOf>
  void set_groups(std::span<const RowGroup> groups, int max_rank, AdapterOf adapter_of) {
    groups_.assign(groups.begin(), groups.end());
    rows_ = groups.back().first + groups.back().count;
    max_rank_ = max_rank;
    rank_stride_ = round_up(max_rank, kLanes);
    adapters_.resize(rows_);
    segments_.clear();
    for (RowGroup& group : groups_) {
      group.first_segment = int(segments_.size());
      for (int row = group.first; row < group.first + group.count; ++row) {
        const LowRank* const adapter = adapters_[row] = adapter_of(row);
        if (!adapter) continue;
        if (row == group.first || adapters_[row - 1] != adapter || segments_.back().count == kSegmentRows) {
          segments_.push_back({adapter + group.expert, row, 0});
        }
        ++segments_.back().count;
      }
      group.segment_count = int(segments_.size()) - group.first_segment;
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
    const Matrix& matrix = matrices_[current_[slot] + group.expert];
    linear(matrix, strip, inputs_[integer_form(matrix)].from(group.first), group.count, out);
    for (const LoraSegment& segment : std::span(segments_).subspan(group.first_segment, group.segment_count)) {
      const LowRank& update = segment.updates[current_[slot]];
      if (!update.down) continue;
      project_up(update, strip, reduced_.from(segment.first, reduced_slot(segment, slot) * rank_stride_),
                 segment.count, out.from(segment.first - group.first));
    }
  }

 private:
  static constexpr int kLeastGroupRows = 96;  // each group reads all the weights, and fewer rows would wait for them
  static constexpr int kSegmentRows = 4 * kTileRows;
  static constexpr int kMostSharingAnInput = 4;  // in a gated delta layer

  // Consecutive rows of one group with one adapter.
  struct LoraSegment {
    const LowRank* updates;  // the adapter's, moved on by the group's expert
    int first, count;
  };

  // The parts of a fused layer share their `down`, so the first of them projects for the rest.
  int reduced_slot(const LoraSegment& segment, int slot) const {
    int first = 0;
    while (segment.updates[current_[first]].down != segment.updates[current_[slot]].down) ++first;
    return first;
  }

  // Readies x for these layers: padded with zeros, in the forms that they take, and at each adapter's rank.
  void set_input(Rows x, std::span<const int> linears) {
    current_ = linears;
    const int count = int(linears.size()), depth = matrices_[linears[0]].depth, padded = round_up(depth, kDepthStep);
    bool bfloat16 = false, integers = false;
    const Matrix* rounded[kIntegerForms] = {};  // by index in `inputs_`, a layer that takes integers
    const int32_t* order = nullptr;  // quantized layers that share an input have the same
    for (const int linear : linears) {
      const Matrix& matrix = matrices_[linear];
      bfloat16 |= takes_bfloat16(matrix);
      integers |= matrix.integer_products;
      if (matrix.integer_products) rounded[integer_form(matrix)] = &matrix;
      if (matrix.order) order = matrix.order;
    }
    const Rows bfloat16s = bfloat16 ? bfloat16s_.shape(rows_, padded / 2) : Rows{};
    const Rows ordered = order ? ordered_.shape(rows_, padded) : x;
    for (int form = 0; form < kIntegerForms; ++form) {
      inputs_[form] = {x, bfloat16s, rounded[form] ? integers_[form].shape(rows_, padded / 2) : Rows{},
                       scales_[form].shape(rows_, scale_floats(padded)), ordered};
    }
    if (bfloat16 || integers || order || padded != depth) {
      for_rows(pool_, rows_, [&](int row) {
        std::fill(x[row] + depth, x[row] + padded, 0.0f);
        if (bfloat16) BFloat16Dot::convert(x[row], padded, bfloat16s[row]);
        for (int k = 0; order && k < padded; ++k) ordered[row][k] = k < depth ? x[row][order[k]] : 0;
        for (int form = 0; form < kIntegerForms; ++form) {
          if (rounded[form]) round_inputs(*rounded[form], inputs_[form], row);
        }
      });
    }
    reduced_ = reduced_buffer_.shape(rows_, count * rank_stride_);
    pool_.run(int(segments_.size()) * count, [&](int task, int) {
      const LoraSegment& segment = segments_[task / count];
      const int slot = task % count;
      if (reduced_slot(segment, slot) != slot) return;
      project_down(segment.updates[linears[slot]], x.from(segment.first), segment.count,
                   reduced_.from(segment.first, slot * rank_stride_));
    });
  }

  const Matrix* const matrices_;
  ThreadPool& pool_;
  int rows_ = 0, max_rank_ = 0, rank_stride_ = 0;
  std::vector<const LowRank*> adapters_;  // by row
  std::vector<RowGroup> groups_;
  std::vector<LoraSegment> segments_;
  std::span<const int> current_;  // the layers that share `inputs_`; valid during a projection
  Inputs inputs_[kIntegerForms]{};  // an int8 layer may stand beside an int4 one
  Rows reduced_{};  // adapters' inputs at their rank, side by side for those layers
  Buffer bfloat16s_, integers_[kIntegerForms], scales_[kIntegerForms], ordered_, reduced_buffer_, scratch_;
};

}  // namespace tokenwire
