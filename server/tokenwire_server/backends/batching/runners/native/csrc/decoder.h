// A dense decoder's forward pass over one step's rows. All arithmetic is float32.
#pragma once

#include <vector>

#include "attention.h"
#include "thread_pool.h"

namespace tokenwire {

// Memory that is kept between steps. Reshaping it does not keep its contents in place.
class Buffer {
 public:
  Rows shape(size_t rows, size_t columns) {
    // An odd number of cache lines, so that the rows of a tile fall into different cache sets.
    const size_t lines = (columns + 15) / 16 | 1;
    if (lines_.size() < rows * lines) lines_.resize(rows * lines);
    return {reinterpret_cast<float*>(lines_.data()), lines * 16};
  }

 private:
  struct alignas(64) Line { float values[16]; };
  std::vector<Line> lines_;
};

class Decoder {
 public:
  Decoder(const Model& model, int threads) : model_(model), pool_(threads) {}

  void run(const Step& step) {
    prepare(step);
    const ThreadPool::Awake awake(pool_);
    for_rows([&](int row) {
      read_output(model_.embedding, step.token_ids[row], model_.embedding_scale, hidden_[row]);
      norm(hidden_[row], model_.layers[0].attention_norm, normed_[row]);
    });
    for (int index = 0; index < model_.layer_count; ++index) {
      const Layer& layer = model_.layers[index];
      const bool last = index + 1 == model_.layer_count;
      project_qkv(layer);
      with_type(model_.cache_format, [&]<class T>(T) {
        rotate_and_store<T>(index, step.cache);
        // Once the last keys and values are stored, only rows that want logits matter.
        if (last) keep_rows(step.logit_rows, step.logit_count);
        attend<T>(index, step.cache);
      });
      if (rows_.empty()) return;
      project(layer.output, queries_, branch_);
      join_branch(layer.attention_output_norm, layer.mlp_norm);
      project_gated(layer);
      project(layer.down, inner_, branch_);
      join_branch(layer.mlp_output_norm, last ? model_.final_norm : model_.layers[index + 1].attention_norm);
    }
    write_logits({step.logits, size_t(model_.head.outputs)});
  }

 private:
  static constexpr int kRowsPerTask = 8;

  // Everything that can throw happens here, before any worker has a task.
  void prepare(const Step& step) {
    rows_.clear();
    int context = 0;
    for (int span = 0; span < step.span_count; ++span) {
      for (int row = step.row_starts[span]; row < step.row_starts[span + 1]; ++row) {
        rows_.push_back({step.block_tables + size_t(span) * step.table_width, step.positions[row]});
        context = std::max(context, step.positions[row] + 1);
      }
    }
    runs_.reserve(rows_.size() + 1);
    const Layer& layer = model_.layers[0];
    const size_t rows = rows_.size();
    hidden_ = buffers_[0].shape(rows, model_.hidden_size);
    normed_ = buffers_[1].shape(rows, model_.hidden_size);
    queries_ = buffers_[2].shape(rows, layer.query.outputs);
    keys_ = buffers_[3].shape(rows, layer.key.outputs);
    values_ = buffers_[4].shape(rows, layer.value.outputs);
    branch_ = buffers_[5].shape(rows, layer.down.outputs);
    inner_ = buffers_[6].shape(rows, layer.gate.outputs);
    const size_t scratch = std::max(Attention<float>::scratch_floats(model_, context), rows * kStrip);
    scratch_ = buffers_[7].shape(pool_.size(), scratch);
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

  void project_strip(const Matrix& matrix, int strip, Rows x, Rows out) const {
    linear(matrix, strip, x, row_count(), out.from(0, strip * kStrip));
  }

  void project(const Matrix& matrix, Rows x, Rows out) {
    pool_.run(strip_count(matrix), [&](int strip, int) { project_strip(matrix, strip, x, out); });
  }

  void project_qkv(const Layer& layer) {
    const int queries = strip_count(layer.query), keys = strip_count(layer.key);
    pool_.run(queries + 2 * keys, [&](int strip, int) {
      if (strip < queries) return project_strip(layer.query, strip, normed_, queries_);
      if (strip < queries + keys) return project_strip(layer.key, strip - queries, normed_, keys_);
      project_strip(layer.value, strip - queries - keys, normed_, values_);
    });
  }

  void project_gated(const Layer& layer) {
    pool_.run(strip_count(layer.gate), [&](int strip, int thread) {
      const Rows gate{scratch_[thread], kStrip}, up = inner_.from(0, strip * kStrip);
      linear(layer.gate, strip, normed_, row_count(), gate);
      linear(layer.up, strip, normed_, row_count(), up);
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

  // The results replace the queries.
  template <class T>
  void attend(int layer_index, void* cache) {
    runs_.clear();
    for (int row = 0; row < row_count(); ++row) {
      if (!row || rows_[row].blocks != rows_[row - 1].blocks || row - runs_.back() == kAttentionRows) {
        runs_.push_back(row);
      }
    }
    const int run_count = int(runs_.size());
    runs_.push_back(row_count());
    const int group_width = model_.heads / model_.kv_heads * model_.head_size;
    pool_.run(run_count * model_.kv_heads, [&](int task, int thread) {
      const int kv_head = task / run_count, first = runs_[task % run_count], end = runs_[task % run_count + 1];
      const Pages<T> pages(model_, cache, layer_index, kv_head);
      Attention<T>(model_, pages, model_.layers[layer_index].window, &rows_[first], end - first, scratch_[thread])
          .run(queries_.from(first, kv_head * group_width));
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
  }

  void write_logits(Rows logits) {
    pool_.run(strip_count(model_.head), [&](int strip, int thread) {
      // Summed in scratch: rows of logits often lie a power of two apart, in the same cache sets.
      const Rows sums{scratch_[thread], kStrip};
      linear(model_.head, strip, normed_, row_count(), sums);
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
  std::vector<Row> rows_;
  std::vector<int> runs_;  // where each run of rows that attend together starts
  Buffer buffers_[8];
  Rows hidden_, normed_, queries_, keys_, values_, branch_, inner_;
  Rows scratch_;  // a row for each thread
};

}  // namespace tokenwire
