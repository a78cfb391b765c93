// The linear recurrence of gated delta layers and of Mamba 2. For each head, with a state S of [key size][value size]:
//
//   S = decay * S + key (x) update,   output = query . S
//
// In Mamba 2 the update is rate * value. The delta rule first subtracts from the value what the decayed state
// recalls for the key. Tokens go one by one even in a prefill, so chunking changes no bit.
#pragma once

#include "convolution.h"

namespace tokenwire {

// Columns of a state are independent. A strip of them is a task, and stays in the first-level cache.
constexpr int kStateVectors = 4, kStateStrip = kStateVectors * kLanes;

inline int state_strips(const RecurrenceSpec& spec) { return ceil_div(spec.value_size, kStateStrip); }
inline int state_floats(const RecurrenceSpec& spec) {
  return spec.heads * state_strips(spec) * spec.key_size * kStateStrip;
}

inline float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

// A decay under e^-40 is lost in rounding anyway. As 0 it makes no subnormal products, which are 20 times as slow.
inline float decay_of(float log_decay) { return log_decay < -40 ? 0 : std::exp(log_decay); }

inline void l2_normalize(float* x, int size, float scale) {
  const float factor = scale / std::sqrt(sum_of_squares(x, size) + 1e-6f);
  for (int i = 0; i < size; ++i) x[i] *= factor;
}

// Readies one row. `steps` become the decays, and `rates` the rates.
inline void prepare_recurrence(const RecurrenceSpec& spec, float* mixed, float* steps, float* rates) {
  const bool delta = spec.rate != kNoLinear;
  for (int head = 0; head < spec.heads; ++head) {
    const float step = softplus(steps[head] + spec.step_bias[head]);
    steps[head] = decay_of(step * spec.log_decay[head]);
    rates[head] = delta ? 1 / (1 + std::exp(-rates[head])) : step;
  }
  for (int i = 0; delta && i < spec.key_heads * spec.key_size; i += spec.key_size) {
    l2_normalize(mixed + spec.query_column + i, spec.key_size, 1 / std::sqrt(float(spec.key_size)));
    l2_normalize(mixed + spec.key_column + i, spec.key_size, 1);
  }
}

struct RecurrenceRows {
  Rows mixed, decays, rates, out;
};

template <bool kDelta>
void scan_strip(const RecurrenceSpec& spec, const StateSpan& span, int head, int strip, const RecurrenceRows& rows) {
  const int depth = spec.key_size, key_offset = head / (spec.heads / spec.key_heads) * depth;
  const int column = head * spec.value_size + strip * kStateStrip;
  const int columns = std::min(kStateStrip, spec.value_size - strip * kStateStrip);
  const size_t offset = spec.state_offset + size_t(head * state_strips(spec) + strip) * depth * kStateStrip;
  float* const state = span.after + offset;
  if (!span.before) std::fill_n(state, depth * kStateStrip, 0.0f);
  const float* from = span.before ? span.before + offset : state;
  const auto key_of = [&](int row) { return rows.mixed[row] + spec.key_column + key_offset; };

  Vec recalled[kStateVectors] = {};  // key . S, for the next token
  for (int i = 0; kDelta && i < depth; ++i) {
    __builtin_prefetch(state + i * kStateStrip, 1, 2);
    TW_UNROLL for (int v = 0; v < kStateVectors; ++v) {
      recalled[v] = fma(splat(key_of(span.first)[i]), load(from + i * kStateStrip + v * kLanes), recalled[v]);
    }
  }
  for (int row = span.first, end = row + span.count; row < end; ++row, from = state) {
    const float* const key = key_of(row);
    const float* const next_key = key_of(std::min(row + 1, end - 1));
    const float* const query = rows.mixed[row] + spec.query_column + key_offset;
    const float decay = rows.decays[row][head], rate = rows.rates[row][head];
    float values[kStateStrip] = {};
    std::copy_n(rows.mixed[row] + spec.value_column + column, columns, values);
    Vec updates[kStateVectors], outputs[kStateVectors];
    TW_UNROLL for (int v = 0; v < kStateVectors; ++v) {
      const Vec value = load(values + v * kLanes);
      updates[v] = (kDelta ? value - decay * recalled[v] : value) * rate;
      outputs[v] = kDelta ? Vec{} : value * spec.skip[head];
      recalled[v] = Vec{};
    }
    for (int i = 0; i < depth; ++i) {
      TW_UNROLL for (int v = 0; v < kStateVectors; ++v) {
        const Vec entry = fma(splat(key[i]), updates[v], load(from + i * kStateStrip + v * kLanes) * decay);
        store(state + i * kStateStrip + v * kLanes, entry);
        outputs[v] = fma(splat(query[i]), entry, outputs[v]);
        if constexpr (kDelta) recalled[v] = fma(splat(next_key[i]), entry, recalled[v]);
      }
    }
    TW_UNROLL for (int v = 0; v < kStateVectors; ++v) store(values + v * kLanes, outputs[v]);
    std::copy_n(values, columns, rows.out[row] + column);
  }
}

inline void scan(ThreadPool& pool, const RecurrenceSpec& spec, std::span<const StateSpan> spans, RecurrenceRows rows) {
  const int count = int(spans.size()), strips = state_strips(spec);
  // Spans vary in length, so each thread gets some heads of every span.
  pool.run(spec.heads * count * strips, [&](int task, int) {
    const StateSpan& span = spans[task / strips % count];
    const int head = task / strips / count, strip = task % strips;
    (spec.rate != kNoLinear ? scan_strip<true> : scan_strip<false>)(spec, span, head, strip, rows);
  });
}

}  // namespace tokenwire
