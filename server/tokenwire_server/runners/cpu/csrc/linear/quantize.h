// Quantizes weights, operation for operation as models/quantizing.py and models/int4.py do, so that every
// instruction set and plain torch give the same codes.
#pragma once

#include <algorithm>
#include <array>

#include "../simd/floats.h"
#include "../thread_pool.h"

namespace tokenwire {

// To the nearest integer, and a tie to the even one. It holds up to 2^22.
TW_INLINE Vec rounded(Vec x) { return x + 0x1.8p23f - 0x1.8p23f; }

// NaN becomes `low`.
TW_INLINE Vec clamped(Vec x, float low, float high) { return smaller(larger(x, splat(low)), splat(high)); }

// Next to 0.5, a float's last place is that of a subnormal float16.
TW_INLINE Vec as_float16(Vec x) {
  const Vec size = Vec(Bits(x) & 0x7fffffff);
  const Vec normal = select(size >= 65520.0f, splat(__builtin_inff()), with_fewer_bits<13>(size));
  return Vec(Bits(select(size < 0x1p-14f, size + 0.5f - 0.5f, normal)) | (Bits(x) & 0x80000000));
}

// A vector of neighbouring weights. Past `count` it has zeros.
template <class T>
TW_INLINE Vec load_weights(const T* from, ptrdiff_t count) {
  T padded[kLanes] = {};
  if (count < kLanes) from = static_cast<const T*>(std::memcpy(padded, from, sizeof(T) * std::max<ptrdiff_t>(count, 0)));
  if constexpr (std::is_same_v<T, BFloat16>) return Vec(__builtin_convertvector(read<Halves>(from), Bits) << 16);
  else return load(from);
}

template <class T>
void row_to_int8(const T* row, int depth, int8_t* codes, float* scale) {
  Ints peaks{};  // compared as integers, NaN is the largest
  for (int k = 0; k < depth; k += kLanes) peaks = larger(Ints(load_weights(row + k, depth - k)) & 0x7fffffff, peaks);
  const float peak = as_float16(splat(std::bit_cast<float>(largest_lane(peaks))))[0];
  const float factor = 1 / larger(1e-30f, peak) * 127;
  *scale = peak / 127;
  for (int k = 0; k < depth; k += kLanes) {
    const Vec values = clamped(rounded(as_float16(load_weights(row + k, depth - k)) * factor), -127, 127);
    const Ints whole = __builtin_convertvector(values, Ints);
    if (depth - k >= kLanes) {
      TW_UNROLL for (int lane = 0; lane < kLanes; ++lane) codes[k + lane] = int8_t(whole[lane]);
    } else {
      for (int lane = 0; lane < depth - k; ++lane) codes[k + lane] = int8_t(whole[lane]);
    }
  }
}

// The search for int4's scales and zeros, with one block in each lane.
class Int4Search {
 public:
  static constexpr int kLargestBlock = 32;

  template <class T>
  Int4Search(const T* weights, int blocks, int block) : blocks_(blocks), block_(block) {
    float flat[kLanes * kLargestBlock];
    for (int at = 0; at < kLanes * block; at += kLanes) store(flat + at, load_weights(weights + at, blocks * block - at));
    for (int k = 0; k < block; ++k) {
      Vec across;
      TW_UNROLL for (int lane = 0; lane < kLanes; ++lane) across[lane] = flat[lane * block + k];
      x_[k] = across;
    }
  }

  void run(uint8_t* codes, BFloat16* scales, BFloat16* zeros) const {
    Vec low{}, high{}, centred[kLargestBlock], unit[kLargestBlock], tried[kLargestBlock];
    for (int k = 0; k < block_; ++k) low = smaller(x_[k], low), high = larger(x_[k], high);
    const Vec mean = sum([&](int k) { return x_[k]; }) / float(block_);
    const Vec middle = (low + high) / 2, extent = select(mean == mean, larger(high - low, splat(1e-30f)), mean);
    for (int k = 0; k < block_; ++k) centred[k] = x_[k] - mean, unit[k] = (x_[k] - middle) / extent;
    Vec scale = extent / kLargestCode, zero = -low / extent * kLargestCode, best{};
    for (const float spread : {14.6f, 15.1f, 15.6f}) {
      for (int k = 0; k < block_; ++k) tried[k] = to_code(unit[k] * spread + kLargestCode / 2);
      const Vec mean_code = sum([&](int k) { return tried[k]; }) / float(block_);
      const Vec covariance = sum([&](int k) { return (tried[k] - mean_code) * centred[k]; });
      const Vec slope = covariance / sum([&](int k) { return (tried[k] - mean_code) * (tried[k] - mean_code); });
      const Vec intercept = mean_code - mean / slope, explained = slope * covariance;
      const Ints better = (explained > best) & (intercept >= 0) & (intercept <= kLargestCode);
      scale = select(better, slope, scale), zero = select(better, intercept, zero), best = select(better, explained, best);
    }
    scale = with_fewer_bits<16>(scale);
    zero = rounded(zero * 16) / 16;
    for (int k = 0; k < block_; k += 8) {
      Bits word{};
      TW_UNROLL for (int i = 0; i < 8; ++i) {
        word |= Bits(__builtin_convertvector(to_code(x_[k + i] / scale + zero), Ints)) << 4 * i;
      }
      const auto words = std::bit_cast<std::array<uint32_t, kLanes>>(word);
      for (int lane = 0; lane < blocks_; ++lane) std::memcpy(codes + (lane * block_ + k) / 2, &words[lane], 4);
    }
    for (int lane = 0; lane < blocks_; ++lane) narrow(scale[lane], scales + lane), narrow(zero[lane], zeros + lane);
  }

 private:
  static constexpr float kLargestCode = 15;

  static TW_INLINE Vec to_code(Vec x) { return rounded(clamped(x, 0, kLargestCode)); }

  // Adds the second half of the terms to the first, until one is left.
  template <class Term>
  TW_INLINE Vec sum(Term term) const {
    Vec sums[kLargestBlock / 2] = {};
    for (int k = 0; k < block_ / 2; ++k) sums[k] = term(k) + term(k + block_ / 2);
    for (int half = block_ / 4; half; half /= 2) {
      for (int k = 0; k < half; ++k) sums[k] += sums[k + half];
    }
    return sums[0];
  }

  const int blocks_, block_;
  Vec x_[kLargestBlock];
};

template <class T>
void to_int8(ThreadPool& pool, const T* weights, int outputs, int depth, int8_t* codes, float* scales) {
  pool.run(outputs, [&](size_t row, int) { row_to_int8(weights + row * depth, depth, codes + row * depth, scales + row); });
}

template <class T>
void to_int4(ThreadPool& pool, const T* weights, size_t blocks, int block, uint8_t* codes, BFloat16* scales,
             BFloat16* zeros) {
  pool.run(int((blocks + kLanes - 1) / kLanes), [&](size_t task, int) {
    const size_t first = task * kLanes;
    const Int4Search search(weights + first * block, int(std::min<size_t>(kLanes, blocks - first)), block);
    search.run(codes + first * block / 2, scales + first, zeros + first);
  });
}

}  // namespace tokenwire
