// A decoder's forward pass over one step's rows. All but the linear layers' products is float32.
//
// Memory is taken only between rounds of the pool, so an exception never meets a worker with a task.
#pragma once

#include <vector>

#include "attention_tasks.h"
#include "experts.h"
#include "linear/packing.h"
#include "recurrence.h"

namespace tokenwire {

class Decoder {
 public:
  Decoder(const Model& model, int threads)
      : model_(model),
        hidden_size_(model.embedding.table.depth),
        pool_(threads),
        linears_(model.linears, pool_),
        experts_(model.linears, pool_),
        attention_(pool_) {
    for (const Sublayer& sublayer : sublayers()) {
      const Operation kind = sublayer.operation;
      const bool stores_keys = kind == Operation::kAttention && sublayer.attention.key != kNoLinear;
      if (stores_keys || kind == Operation::kShortConvolution || kind == Operation::kRecurrence) {
        last_to_store_ = &sublayer;
      }
    }
  }

  void run(const Step& step) {
    read_rows(step);
    const ThreadPool::Awake awake(pool_);
    embed(step.token_ids);
    const bool keeps_all = step.hidden_count > step.logit_count;
    for (const Sublayer& sublayer : sublayers()) {
      // Once the last keys or state are stored, only rows that want logits matter.
      const auto stored = [&](Rows live) {
        if (&sublayer == last_to_store_ && !keeps_all) keep_logit_rows(step, live);
        return !rows_.empty();
      };
      switch (sublayer.operation) {
        case Operation::kAttention: attend(sublayer.attention, step, stored); break;
        case Operation::kShortConvolution: convolve_gated(sublayer.short_convolution, stored); break;
        case Operation::kRecurrence: recur(sublayer.recurrence, stored); break;
        case Operation::kMlp: feed_forward(sublayer.mlp); break;
        case Operation::kExperts: mix_experts(sublayer.experts); break;
      }
      if (rows_.empty()) return;
      join_branch(sublayer, norm_before(&sublayer + 1));
    }
    if (step.hidden_count) write_normed(step.hidden_states);
    if (keeps_all) keep_logit_rows(step, {});
    if (rows_.empty()) return;
    if (model_.head != kNoLinear) return write_logits({step.logits, size_t(linears_.outputs(model_.head))});
    write_normed(step.logits);
  }

 private:
  std::span<const Sublayer> sublayers() const { return {model_.sublayers, size_t(model_.sublayer_count)}; }
  int row_count() const { return int(rows_.size()); }

  const Norm& norm_before(const Sublayer* sublayer) const {
    return sublayer == model_.sublayers + model_.sublayer_count ? model_.final_norm : sublayer->input_norm;
  }

  template <class Body>
  void for_rows(Body body) { tokenwire::for_rows(pool_, row_count(), body); }

  // Rows in `buffer` for the outputs of a linear layer.
  Rows outputs_of(int linear, Buffer& buffer) { return buffer.shape(rows_.size(), linears_.outputs(linear)); }

  void read_rows(const Step& step) {
    rows_.clear();
    spans_.clear();
    for (int span = 0; span < step.span_count; ++span) {
      const auto slot = [&](int which) {
        return step.states + size_t(step.state_slots[2 * span + which]) * model_.state_floats;
      };
      const int first = step.row_starts[span];
      spans_.push_back({first, step.row_starts[span + 1] - first, step.positions[first] ? slot(0) : nullptr, slot(1)});
      const size_t table = size_t(span) * step.table_width;
      for (int row = step.row_starts[span]; row < step.row_starts[span + 1]; ++row) {
        rows_.push_back({{step.block_tables[0] + table, step.block_tables[1] + table}, step.positions[row],
                         step.rope_positions[row], step.adapters[span]});
      }
    }
    images_ = step.images;
    for (int i = 0; i < images_.count; ++i) {
      const int index = images_.rows[i];
      Row& row = rows_[index];
      row.features = images_.features + size_t(i) * images_.depth * hidden_size_;
      for (const int which : {0, 1}) {
        row.rope_axes[which] = images_.rope_axes[which * rows_.size() + index];
        row.ahead[which] = images_.ahead[which * rows_.size() + index];
      }
    }
    linears_.set_rows(rows_, step.max_rank);
    hidden_ = buffers_.hidden.shape(rows_.size(), hidden_size_);
    normed_ = buffers_.normed.shape(rows_.size(), hidden_size_);
    branch_ = buffers_.branch.shape(rows_.size(), hidden_size_);
  }

  static void look_up(const Embedding& embedding, int token_id, float* out) {
    unpack(embedding.table, token_id, 1, out);
    scale_row(out, embedding.table.depth, embedding.scale);
    normalize(embedding.norm, out, embedding.table.depth, out);
  }

  void embed(const int32_t* token_ids) {
    for_rows([&](int row) {
      if (const float* const features = rows_[row].features) std::copy_n(features, hidden_size_, hidden_[row]);
      else look_up(model_.embedding, token_ids[row], hidden_[row]);
      normalize(norm_before(model_.sublayers), hidden_[row], hidden_size_, normed_[row]);
    });
    const LayerInputs& spec = model_.layer_inputs;
    if (spec.projection == kNoLinear) return;
    const int width = spec.embedding.table.depth;
    // The last layer's gate reads a whole strip.
    layer_inputs_ = buffers_.layer_inputs.shape(rows_.size(), width + kStrip);
    const Rows embedded = buffers_.inner.shape(rows_.size(), width);
    linears_.project(hidden_, {{spec.projection, layer_inputs_}});
    for_rows([&](int row) {
      float* const inputs = layer_inputs_[row];
      scale_row(inputs, width, spec.projection_scale);
      normalize(spec.norm, inputs, width, inputs);
      look_up(spec.embedding, token_ids[row], embedded[row]);
      for (int i = 0; i < width; ++i) inputs[i] = (inputs[i] + embedded[row][i]) * spec.scale;
    });
  }

  // Each mixer calls stored(rows that it still needs) after writing its cache, and goes on if that returns true.
  template <class Stored>
  void attend(const AttentionSpec& spec, const Step& step, Stored stored) {
    const Cache cache{step.caches[spec.pool], size_t(model_.block_elements[spec.pool])};
    const Rows queries = outputs_of(spec.query, buffers_.queries);
    const Rows keys = outputs_of(spec.key, buffers_.keys), values = outputs_of(spec.key, buffers_.values);
    linears_.project(normed_, {{spec.query, queries}, {spec.key, keys}, {spec.value, values}});
    with_float_type(model_.cache_format, [&]<class T>(T) {
      for_rows([&](int row) {
        finish_queries(spec, rows_[row], queries[row]);
        if (spec.key != kNoLinear) store_keys<T>(spec, cache, rows_[row], keys[row], values[row]);
      });
      if (!stored(queries)) return;
      attention_.run<T>(spec, cache, rows_, queries);
      linears_.project(gated_heads(spec, queries), {{spec.output, branch_}});
    });
  }

  Rows gated_heads(const AttentionSpec& spec, Rows heads) {
    if (spec.gate == kNoLinear) return heads;
    if (!spec.gate_per_head) return sigmoid_of(spec.gate, heads);
    const Rows gates = sigmoid_of(spec.gate);
    for_rows([&](int row) {
      for (int head = 0; head < spec.heads; ++head) {
        scale_row(heads[row] + head * spec.head_size, spec.head_size, gates[row][head]);
      }
    });
    return heads;
  }

  // Under a multimodal rope, each of an image token's pairs rotates by its time, its row or its column.
  void rotate_head(const Rope& rope, const Row& row, float* head) const {
    if (!row.features) return rotate(rope, [position = row.rope_position](int) { return position; }, head);
    const auto position_of = [&](int pair) {
      const int axis = pair < images_.pair_count ? images_.pair_axes[pair] : 0;
      return axis ? row.rope_axes[axis - 1] : row.rope_position;
    };
    rotate(rope, position_of, head);
  }

  void finish_queries(const AttentionSpec& spec, const Row& row, float* queries) const {
    const int width = spec.heads * spec.head_size;
    normalize(spec.query_norm, queries, width, queries);
    for (int i = 0; i < width; i += spec.head_size) rotate_head(spec.rope, row, queries + i);
    if (spec.query_growth) {
      scale_row(queries, width, 1 + spec.query_growth * std::log(float(1 + row.position / spec.query_growth_period)));
    }
  }

  template <class T>
  void store_keys(const AttentionSpec& spec, Cache cache, const Row& row, float* keys, float* values) const {
    const int size = spec.head_size, width = spec.kv_heads * size;
    normalize(spec.value_norm, spec.value == kNoLinear ? keys : values, width, values);
    normalize(spec.key_norm, keys, width, keys);
    for (int head = 0; head < spec.kv_heads; ++head) {
      rotate_head(spec.rope, row, keys + head * size);
      Pages<T>(cache, spec, head).write(row, keys + head * size, values + head * size);
    }
  }

  template <class Stored>
  void convolve_gated(const ShortConvolutionSpec& spec, Stored stored) {
    const Rows inputs = outputs_of(spec.input, buffers_.values), gates = outputs_of(spec.input_gate, buffers_.keys);
    const Rows out = outputs_of(spec.output_gate, buffers_.gates);
    linears_.project(normed_, {{spec.input, inputs}, {spec.input_gate, gates}, {spec.output_gate, out}});
    for_rows([&, width = spec.convolution.channels](int row) {
      for (int i = 0; i < width; i += kLanes) store(inputs[row] + i, load(inputs[row] + i) * load(gates[row] + i));
    });
    convolve(pool_, spec.convolution, spans_, inputs, [&](int row, int i, Vec result) TW_LAMBDA_INLINE {
      store(out[row] + i, load(out[row] + i) * result);
    });
    if (stored(out)) linears_.project(out, {{spec.output, branch_}});
  }

  template <class Stored>
  void recur(const RecurrenceSpec& spec, Stored stored) {
    const Rows projected = outputs_of(spec.mixed, buffers_.keys), gates = outputs_of(spec.gate, buffers_.gates);
    const RecurrenceRows rows{outputs_of(spec.mixed, buffers_.values), outputs_of(spec.step, buffers_.steps),
                              outputs_of(spec.step, buffers_.rates), outputs_of(spec.gate, buffers_.inner)};
    linears_.project(normed_,
                     {{spec.mixed, projected}, {spec.gate, gates}, {spec.step, rows.decays}, {spec.rate, rows.rates}});
    convolve(pool_, spec.convolution, spans_, projected, [&](int row, int i, Vec result) TW_LAMBDA_INLINE {
      store(rows.mixed[row] + i, activate(Activation::kSilu, result));
    });
    for_rows([&](int row) { prepare_recurrence(spec, rows.mixed[row], rows.decays[row], rows.rates[row]); });
    scan(pool_, spec, spans_, rows);
    for_rows([&, width = spec.heads * spec.value_size, norm_first = spec.rate != kNoLinear](int row) {
      float* const out = rows.out[row];
      if (norm_first) normalize(spec.norm, out, width, out);
      for (int i = 0; i < width; i += kLanes) {
        store(out + i, load(out + i) * activate(Activation::kSilu, load(gates[row] + i)));
      }
      if (!norm_first) normalize(spec.norm, out, width, out);
    });
    if (stored(rows.out)) linears_.project(rows.out, {{spec.output, branch_}});
  }

  void feed_forward(const MlpSpec& spec) {
    const Rows factors = spec.layer_input_column < 0 ? Rows{} : layer_inputs_.from(0, spec.layer_input_column);
    linears_.project(project_gated(linears_, spec, normed_, buffers_.inner, factors), {{spec.down, branch_}});
  }

  void mix_experts(const ExpertsSpec& spec) {
    const Rows logits = outputs_of(spec.router.logits, buffers_.steps);
    linears_.project(renormed(spec.router.norm), {{spec.router.logits, logits}});
    const bool has_shared = spec.shared.gate != kNoLinear;
    const Rows routed = has_shared ? buffers_.values.shape(rows_.size(), hidden_size_) : branch_;
    experts_.run(spec, logits, renormed(spec.input_norm), linears_, hidden_size_, routed);
    if (!has_shared) return;
    feed_forward(spec.shared);
    const Rows gates = spec.shared_gate == kNoLinear ? Rows{} : sigmoid_of(spec.shared_gate);
    for_rows([&, size = hidden_size_](int row) {
      normalize(spec.routed_norm, routed[row], size, routed[row]);
      normalize(spec.shared_norm, branch_[row], size, branch_[row]);
      const float gate = gates.data ? gates[row][0] : 1;
      for (int i = 0; i < size; ++i) branch_[row][i] = branch_[row][i] * gate + routed[row][i];
    });
  }

  // The residual stream under another norm than the sublayer's, if there is one.
  Rows renormed(const Norm& norm) {
    if (!norm.weight) return normed_;
    const Rows out = buffers_.keys.shape(rows_.size(), hidden_size_);
    for_rows([&](int row) { normalize(norm, hidden_[row], hidden_size_, out[row]); });
    return out;
  }

  // sigmoid(gate(normed)), times `factors` if there are any.
  Rows sigmoid_of(int gate, Rows factors = {}) {
    const MlpSpec spec{.gate = gate, .up = kNoLinear, .activation = Activation::kSigmoid};
    return project_gated(linears_, spec, normed_, buffers_.inner, factors);
  }

  // Adds the branch to the residual stream, and norms that for whatever comes next.
  void join_branch(const Sublayer& sublayer, const Norm& next_norm) {
    for_rows([&, size = hidden_size_](int row) {
      float* const hidden = hidden_[row];
      float* const branch = branch_[row];
      normalize(sublayer.output_norm, branch, size, branch);
      scale_row(branch, size, sublayer.branch_scale);
      for (int i = 0; i < size; ++i) hidden[i] += branch[i];
      scale_row(hidden, size, sublayer.stream_scale);
      if (const int depth = sublayer.finished_layers; rows_[row].features && depth && depth < images_.depth) {
        const float* const features = rows_[row].features + size_t(depth) * size;
        for (int i = 0; i < size; ++i) hidden[i] += features[i];
      }
      normalize(next_norm, hidden, size, normed_[row]);
    });
  }

  void keep_logit_rows(const Step& step, Rows live) {
    for (int row = 0; row < step.logit_count; ++row) {
      const int from = step.logit_rows[row];
      if (from == row) continue;
      rows_[row] = rows_[from];
      for (const Rows table : {hidden_, normed_, live, layer_inputs_}) {
        std::copy_n(table[from], table.stride, table[row]);
      }
    }
    rows_.resize(step.logit_count);
    linears_.set_rows(rows_, step.max_rank);
  }

  void write_normed(float* out) {
    for_rows([&](int row) { std::copy_n(normed_[row], hidden_size_, out + size_t(row) * hidden_size_); });
  }

  void write_logits(Rows logits) {
    // Logits are not summed in place: their rows often lie a power of two apart, in the same cache sets.
    linears_.project_strips(normed_, {&model_.head, 1}, [&](RowGroup group, int strip, Rows sums) {
      const Rows out = logits.from(group.first, strip * kStrip);
      for (int row = 0; row < group.count; ++row) {
        for (int i = 0; i < kStrip; i += kLanes) {
          const Vec raw = load(sums[row] + i) * model_.logit_scale;
          store(out[row] + i, model_.logit_softcap ? softcap(raw, model_.logit_softcap) : raw);
        }
      }
    });
  }

  const Model model_;
  const int hidden_size_;
  const Sublayer* last_to_store_ = nullptr;
  ThreadPool pool_;
  Linears linears_;
  Experts experts_;
  AttentionTasks attention_;
  std::vector<Row> rows_;
  std::vector<StateSpan> spans_;
  ImageRows images_{};
  struct { Buffer hidden, normed, branch, layer_inputs, queries, keys, values, inner, gates, steps, rates; } buffers_;
  Rows hidden_{}, normed_{}, branch_{}, layer_inputs_{};  // these last for a whole step
};

}  // namespace tokenwire
