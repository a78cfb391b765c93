// Arithmetic on single vectors and rows. NaN always passes through, so that the sampler can report it.
#pragma once

#include <cmath>

#include "floats.h"

namespace tokenwire {

// Within 2e-7 of e^x, up to x = 80. It is exactly 0 under -80, which keeps slow subnormal numbers out.
TW_INLINE Vec exp_of_small(Vec x) {
  const Ints vanishes = x < -80.0f;
  // x = n ln 2 + r. Adding 1.5 * 2^23 rounds n and leaves it in the low bits.
  const Vec shifted = fma(x, splat(1.44269504f), splat(0x1.8p23f));
  const Vec n = shifted - 0x1.8p23f;
  const Vec r = fma(n, splat(-1.42860677e-6f), fma(n, splat(-0.693145752f), x));
  Vec series = splat(1.0f / 720);
  TW_UNROLL for (const float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = fma(series, r, splat(term));
  }
  return select(vanishes, Vec{}, series * Vec((Bits(shifted) + 127) << 23));
}

TW_INLINE Vec exp(Vec x) { return exp_of_small(select(x > 80.0f, splat(80.0f), x)); }

// cap * tanh(x / cap)
TW_INLINE Vec softcap(Vec x, float cap) {
  const Vec t = x / cap;
  const Vec t2 = t * t;
  // Near 0 the exponential form cancels, and the series is exact to rounding.
  const Vec near = fma(x * t2, fma(t2, fma(t2, splat(-17.0f / 315), splat(2.0f / 15)), splat(-1.0f / 3)), x);
  return select(t2 < 0.04f, near, cap - 2 * cap / (exp(t + t) + 1.0f));
}

// Both activations are x * sigmoid(something).
TW_INLINE Vec activate(Activation activation, Vec x) {
  const Vec inner = activation == Activation::kSilu ? x : 1.59576912f * x * (1.0f + 0.044715f * x * x);
  return x / (1.0f + exp(-inner));
}

inline void rms_norm(const float* x, const float* weight, int size, float epsilon, float* out) {
  Vec squares{};
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) squares = fma(load(x + i), load(x + i), squares);
  float sum = sum_lanes(squares);
  for (; i < size; ++i) sum += x[i] * x[i];
  const float scale = 1 / std::sqrt(sum / size + epsilon);
  for (i = 0; i < size; ++i) out[i] = x[i] * scale * weight[i];
}

inline void rotate(float* head, const float* angles, int head_size) {
  const int half = head_size / 2;
  for (int i = 0; i < half; ++i) {
    const float a = head[i], b = head[half + i], cos = angles[i], sin = angles[half + i];
    head[i] = a * cos - b * sin;
    head[half + i] = b * cos + a * sin;
  }
}

}  // namespace tokenwire
