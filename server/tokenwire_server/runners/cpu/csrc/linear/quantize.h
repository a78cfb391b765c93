// Quantizes weights to int8, operation for operation as models/weights/bnb.py does, so that every instruction
// set and plain torch give the same codes.
#pragma once

#include <algorithm>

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

template <class T>
void to_int8(ThreadPool& pool, const T* weights, int outputs, int depth, int8_t* codes, float* scales) {
  pool.run(outputs, [&](size_t row, int) { row_to_int8(weights + row * depth, depth, codes + row * depth, scales + row); });
}

}  // namespace tokenwire
