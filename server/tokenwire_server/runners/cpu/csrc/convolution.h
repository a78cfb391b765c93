// Depthwise causal convolution along each sequence. Its state is the inputs of the last taps - 1 tokens.
#pragma once

#include <span>

#include "simd/elementwise.h"
#include "thread_pool.h"

namespace tokenwire {

// One sequence's rows in a step. Its state is read from one slot and written to another, so that the step can be
// run again.
struct StateSpan {
  int first, count;
  const float* before;  // null at the start of a sequence, where the state is zero
  float* after;
};

// Channels are padded with zeros to a multiple of this, in the weights and in the state.
constexpr int kChannelStep = 64;

inline int state_floats(const Convolution& spec) { return (spec.taps - 1) * round_up(spec.channels, kChannelStep); }

// Calls finish(row, channel, result) for every vector of channels.
template <class Finish>
void convolve(ThreadPool& pool, const Convolution& spec, std::span<const StateSpan> spans, Rows x, Finish finish) {
  constexpr int kChannelsPerTask = 8 * kChannelStep;
  static constexpr float kZeros[kChannelsPerTask] = {};
  const int width = round_up(spec.channels, kChannelStep), parts = ceil_div(width, kChannelsPerTask);
  const int history = spec.taps - 1;
  pool.run(int(spans.size()) * parts, [&](int task, int) {
    const StateSpan& span = spans[task / parts];
    const int first = task % parts * kChannelsPerTask, size = std::min(kChannelsPerTask, width - first);
    const auto input = [&](int token) -> const float* {
      if (token >= 0) return x[span.first + token] + first;
      return span.before ? span.before + spec.state_offset + (history + token) * width + first : kZeros;
    };
    for (int token = 0; token < span.count; ++token) {
      const float* inputs[kMostTaps];
      for (int tap = 0; tap < spec.taps; ++tap) inputs[tap] = input(token - history + tap);
      for (int i = 0; i < size; i += kLanes) {
        Vec sum = load(spec.bias + first + i);
        for (int tap = 0; tap < spec.taps; ++tap) {
          sum = fma(load(spec.weights + tap * width + first + i), load(inputs[tap] + i), sum);
        }
        finish(span.first + token, first + i, sum);
      }
    }
    for (int age = 0; age < history; ++age) {
      std::copy_n(input(span.count - history + age), size, span.after + spec.state_offset + age * width + first);
    }
  });
}

}  // namespace tokenwire
