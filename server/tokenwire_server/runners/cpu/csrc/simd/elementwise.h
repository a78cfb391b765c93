// Arithmetic on single vectors and rows. NaN always passes through, so that the sampler can report it.
#pragma once

#include <algorithm>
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

// SiLU and GELU's tanh form are both x * sigmoid(something).
TW_INLINE Vec activate(Activation activation, Vec x) {
  if (activation == Activation::kReluSquared) return select(x < 0.0f, Vec{}, x * x);
  const Vec inner = activation == Activation::kGeluTanh ? 1.59576912f * x * (1.0f + 0.044715f * x * x) : x;
  return (activation == Activation::kSigmoid ? splat(1.0f) : x) / (1.0f + exp(-inner));
}

// gpt-oss's gated activation.
TW_INLINE Vec clamped_swiglu(Vec gate, Vec up, float alpha, float limit) {
  gate = select(gate > limit, splat(limit), gate);
  up = select(up > limit, splat(limit), select(up < -limit, splat(-limit), up));
  return (up + 1.0f) * gate * activate(Activation::kSigmoid, gate * alpha);
}

inline void scale_row(float* x, int width, float scale) {
  if (scale == 1) return;
  for (int i = 0; i < width; ++i) x[i] *= scale;
}

inline float sum_of_squares(const float* x, int size) {
  Vec squares{};
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) squares = fma(load(x + i), load(x + i), squares);
  float sum = sum_lanes(squares);
  for (; i < size; ++i) sum += x[i] * x[i];
  return sum;
}

inline void rms_norm(const float* x, const float* weight, int size, float epsilon, float* out) {
  const float scale = 1 / std::sqrt(sum_of_squares(x, size) / size + epsilon);
  for (int i = 0; i < size; ++i) out[i] = x[i] * scale * weight[i];
}

// Norms each group of `norm.size` values, such as a head. With no norm, it copies.
inline void normalize(const Norm& norm, const float* x, int width, float* out) {
  if (norm.weight) {
    const float* weight = norm.weight;
    for (int i = 0; i < width; i += norm.size, weight += norm.weight_stride) {
      rms_norm(x + i, weight, norm.size, norm.epsilon, out + i);
    }
  } else if (out != x) {
    std::copy_n(x, width, out);
  }
}

// Rotary embedding of a head's first 2 * pairs values. Pair i turns by position_of(i).
template <class Position>
inline void rotate(const Rope& rope, Position position_of, float* head) {
  const int pairs = rope.pairs;
  const float* const table = rope.table;
  const auto turn = [&](int i, float& x, float& y) TW_LAMBDA_INLINE {
    const float* const angles = table + size_t(position_of(i)) * 2 * pairs;
    const float a = x, b = y, cos = angles[i], sin = angles[pairs + i];
    x = a * cos - b * sin;
    y = b * cos + a * sin;
  };
  if (rope.interleaved) {
    for (int i = 0; i < pairs; ++i) turn(i, head[2 * i], head[2 * i + 1]);
  } else {
    for (int i = 0; i < pairs; ++i) turn(i, head[i], head[pairs + i]);
  }
}

}  // namespace tokenwire
