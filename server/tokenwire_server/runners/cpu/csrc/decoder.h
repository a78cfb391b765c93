// A dense decoder's forward pass over one step's rows. All but the linear layers' products is float32.
#pragma once

#include <vector>

#include "attention_tasks.h"
#include "low_rank.h"
#include "packing.h"

namespace tokenwire {

class Decoder {
 public:
  Decoder(const Model& model, int threads) : model_(model), pool_(threads), attention_(model_, pool_) {}

  void run(const Step& step) {
    prepare(step);
    const ThreadPool::Awake awake(pool_);
    for_rows([&](int row) {
      // Read from the packed form, so that a tied embedding and head share one copy.
      unpack(model_.embedding, step.token_ids[row], 1, hidden_[row]);
      for (int i = 0; i < model_.hidden_size; ++i) hidden_[row][i] *= model_.embedding_scale;
      norm(hidden_[row], model_.layers[0].attention_norm, normed_[row]);
    });
    for (int index = 0; index < model_.layer_count; ++index) {
      const Layer& layer = model_.layers[index];
      const bool last = index + 1 == model_.layer_count;
      project_qkv(index);
      with_float_type(model_.cache_format, [&]<class T>(T) {
        rotate_and_store<T>(index, step.cache);
        // Once the last keys and values are stored, only rows that want logits matter.
        if (last) keep_rows(step.logit_rows, step.logit_count);
        attention_.run<T>(index, step.cache, rows_, queries_);
      });
      if (rows_.empty()) return;
      project_branch(index, kOutput, queries_);
      join_branch(layer.attention_output_norm, layer.mlp_norm);
      project_gated(index);
      project_branch(index, kDown, inner_);
      join_branch(layer.mlp_output_norm, last ? model_.final_norm : model_.layers[index + 1].attention_norm);
    }
    write_logits({step.logits, size_t(model_.head.outputs)});
  }

 private:
  static constexpr int kRowsPerTask = 8;
  static constexpr int kStretchRows = 4 * kTileRows;
  static constexpr int kMostSharingAnInput = 3;  // query, key and value

  // Consecutive rows with one adapter.
  struct Stretch {
    const LowRank* adapter;
    int first, count;
  };

  // Everything that can throw happens here, before any worker has a task.
  void prepare(const Step& step) {
    rows_.clear();
    for (int span = 0; span < step.span_count; ++span) {
      for (int row = step.row_starts[span]; row < step.row_starts[span + 1]; ++row) {
        rows_.push_back({step.block_tables + size_t(span) * step.table_width, step.positions[row],
                         step.adapters[span]});
      }
    }
    attention_.reserve(rows_);
    stretches_.reserve(rows_.size());
    find_stretches();
    const Matrix* matrices = model_.layers[0].projections;
    const size_t rows = rows_.size();
    hidden_ = buffers_[0].shape(rows, model_.hidden_size);
    normed_ = buffers_[1].shape(rows, model_.hidden_size);
    queries_ = buffers_[2].shape(rows, matrices[kQuery].outputs);
    keys_ = buffers_[3].shape(rows, matrices[kKey].outputs);
    values_ = buffers_[4].shape(rows, matrices[kValue].outputs);
    branch_ = buffers_[5].shape(rows, matrices[kDown].outputs);
    inner_ = buffers_[6].shape(rows, matrices[kGate].outputs);
    scratch_ = buffers_[7].shape(pool_.size(), rows * kStrip);
    rank_stride_ = round_up(step.max_rank, kPanel);
    reduced_ = buffers_[8].shape(rows, kMostSharingAnInput * rank_stride_);
    const int deepest = std::max({model_.hidden_size, matrices[kOutput].depth, matrices[kDown].depth});
    const int depth = round_up(deepest, kDepthStep);
    inputs_.bfloat16s = buffers_[9].shape(kHasBFloat16Dot ? rows : 0, depth / 2);
    inputs_.int16s = buffers_[10].shape(rows, depth / 2);
    inputs_.scales = buffers_[11].shape(rows, depth / kDepthStep);
  }

  void find_stretches() {
    stretches_.clear();
    for (int row = 0; row < row_count(); ++row) {
      const LowRank* adapter = rows_[row].adapter;
      if (!adapter) continue;
      if (!row || rows_[row - 1].adapter != adapter || stretches_.back().count == kStretchRows) {
        stretches_.push_back({adapter, row, 0});
      }
      ++stretches_.back().count;
    }
  }

  int row_count() const { return int(rows_.size()); }

  template <class Body>
  void for_rows(Body body) {
    pool_.run(ceil_div(row_count(), kRowsPerTask), [&](int task, int) {
      for (int row = task * kRowsPerTask; row < std::min(row_count(), (task + 1) * kRowsPerTask); ++row) body(row);
    });
  }

  void norm(const float* x, const float* weight, float* out) const {
    rms_norm(x, weight, model_.hidden_size, model_.norm_epsilon, out);
  }

  // Linear layers are numbered as an adapter's updates are: [layer][projection], then the head.
  const Matrix& matrix(int number) const {
    const int layer = number / kProjectionCount;
    return layer == model_.layer_count ? model_.head : model_.layers[layer].projections[number % kProjectionCount];
  }

  // Readies x for `count` linear layers, from `first` on: in the forms that they take, and at each adapter's rank.
  void take_inputs(int first, int count, Rows x) {
    inputs_.floats = x;
    bool bfloat16 = false;
    int block = 0;  // layers that share an input are never quantized in two ways
    for (int number = first; number < first + count; ++number) {
      bfloat16 |= takes_bfloat16(matrix(number));
      if (matrix(number).integer_products) block = input_block(matrix(number).format);
    }
    if (bfloat16 || block) {
      for_rows([&, depth = matrix(first).depth](int row) {
        if (bfloat16) BFloat16Dot::convert(x[row], depth, inputs_.bfloat16s[row]);
        if (block) Int16Dot::convert(x[row], depth, block, inputs_.int16s[row], inputs_.scales[row]);
      });
    }
    pool_.run(int(stretches_.size()) * count, [&](int task, int) {
      const Stretch& stretch = stretches_[task / count];
      const LowRank& update = stretch.adapter[first + task % count];
      project_down(update, x.from(stretch.first), stretch.count,
                   reduced_.from(stretch.first, task % count * rank_stride_));
    });
  }

  // One strip of linear layer `first + offset`, with each row's adapter, after `take_inputs(first, ...)`.
  void project(int first, int offset, int strip, Rows out) const {
    linear(matrix(first + offset), strip, inputs_, row_count(), out);
    for (const Stretch& stretch : stretches_) {
      const LowRank& update = stretch.adapter[first + offset];
      if (!update.down.weights) continue;
      project_up(update, strip, reduced_.from(stretch.first, offset * rank_stride_), stretch.count,
                 out.from(stretch.first));
    }
  }

  void project_branch(int layer, Projection projection, Rows x) {
    const int number = layer * kProjectionCount + projection;
    take_inputs(number, 1, x);
    pool_.run(strip_count(matrix(number)), [&](int strip, int) {
      project(number, 0, strip, branch_.from(0, strip * kStrip));
    });
  }

  void project_qkv(int layer) {
    const int first = layer * kProjectionCount + kQuery;
    const Rows outs[] = {queries_, keys_, values_};
    take_inputs(first, 3, normed_);
    pool_.run(strip_count(matrix(first)) + 2 * strip_count(matrix(first + 1)), [&](int strip, int) {
      int offset = 0;
      while (strip >= strip_count(matrix(first + offset))) strip -= strip_count(matrix(first + offset++));
      project(first, offset, strip, outs[offset].from(0, strip * kStrip));
    });
  }

  void project_gated(int layer) {
    const int first = layer * kProjectionCount + kGate;
    take_inputs(first, 2, normed_);
    pool_.run(strip_count(matrix(first)), [&](int strip, int thread) {
      const Rows gate{scratch_[thread], kStrip}, up = inner_.from(0, strip * kStrip);
      project(first, 0, strip, gate);
      project(first, 1, strip, up);
      for (int row = 0; row < row_count(); ++row) {
        for (int i = 0; i < kStrip; i += kLanes) {
          store(up[row] + i, activate(model_.activation, load(gate[row] + i)) * load(up[row] + i));
        }
      }
    });
  }

  // Adds the branch to the residual stream, and norms that for whatever comes next.
  void join_branch(const float* branch_norm, const float* next_norm) {
    for_rows([&](int row) {
      float* const hidden = hidden_[row];
      float* const branch = branch_[row];
      if (branch_norm) norm(branch, branch_norm, branch);
      for (int i = 0, size = model_.hidden_size; i < size; ++i) hidden[i] += branch[i];
      norm(hidden, next_norm, normed_[row]);
    });
  }

  template <class T>
  void rotate_and_store(int layer_index, void* cache) {
    const Layer& layer = model_.layers[layer_index];
    const int size = model_.head_size;
    for_rows([&](int row) {
      const auto place = [&](float* head, const float* head_norm) {
        if (head_norm) rms_norm(head, head_norm, size, model_.norm_epsilon, head);
        rotate(head, model_.rope + size_t(rows_[row].position) * size, size);
      };
      for (int head = 0; head < model_.heads; ++head) place(queries_[row] + head * size, layer.query_norm);
      for (int head = 0; head < model_.kv_heads; ++head) {
        float* const key = keys_[row] + head * size;
        place(key, layer.key_norm);
        Pages<T>(model_, cache, layer_index, head).write(rows_[row], key, values_[row] + head * size);
      }
    });
  }

  void keep_rows(const int32_t* kept, int count) {
    for (int row = 0; row < count; ++row) {
      if (kept[row] == row) continue;
      rows_[row] = rows_[kept[row]];
      std::copy_n(hidden_[kept[row]], hidden_.stride, hidden_[row]);
      std::copy_n(queries_[kept[row]], queries_.stride, queries_[row]);
    }
    rows_.resize(count);
    find_stretches();
  }

  void write_logits(Rows logits) {
    const int head = model_.layer_count * kProjectionCount;
    take_inputs(head, 1, normed_);
    pool_.run(strip_count(model_.head), [&](int strip, int thread) {
      // Summed in scratch: rows of logits often lie a power of two apart, in the same cache sets.
      const Rows sums{scratch_[thread], kStrip};
      project(head, 0, strip, sums);
      for (int row = 0; row < row_count(); ++row) {
        for (int i = 0; i < kStrip; i += kLanes) {
          const Vec raw = load(sums[row] + i);
          store(logits[row] + strip * kStrip + i, model_.logit_softcap ? softcap(raw, model_.logit_softcap) : raw);
        }
      }
    });
  }

  const Model model_;
  ThreadPool pool_;
  AttentionTasks attention_;
  std::vector<Row> rows_;
  Buffer buffers_[12];
  Inputs inputs_{};
  Rows hidden_, normed_, queries_, keys_, values_, branch_, inner_;
  std::vector<Stretch> stretches_;
  Rows reduced_;  // adapters' inputs at their rank, side by side for the layers that share an input
  int rank_stride_;
  Rows scratch_;  // a row for each thread
};

}  // namespace tokenwire
