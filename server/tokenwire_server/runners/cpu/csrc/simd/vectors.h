// The vector types, as wide as the instruction set that this build is for.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

// Tests set these themselves, to run another machine's code over emulated instructions.
#if !defined(TOKENWIRE_LANES)
#if defined(__AVX512BW__)
#define TOKENWIRE_AVX512
#define TOKENWIRE_LANES 16
#elif defined(__AVX2__)
#define TOKENWIRE_AVX2
#define TOKENWIRE_LANES 8
#elif defined(__aarch64__)
#define TOKENWIRE_NEON
#define TOKENWIRE_LANES 4
#else
#define TOKENWIRE_LANES 4
#endif
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#define TOKENWIRE_VNNI
#endif
#if defined(__ARM_FEATURE_DOTPROD)
#define TOKENWIRE_DOTPROD
#endif
#if defined(__ARM_FEATURE_MATMUL_INT8)
#define TOKENWIRE_I8MM
#endif
#if defined(__AVX512BF16__)
#define TOKENWIRE_BFLOAT16_DOT
#endif
#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif
#endif

#define TW_INLINE inline __attribute__((always_inline))
#define TW_LAMBDA_INLINE __attribute__((always_inline))
#define TW_UNROLL _Pragma("GCC unroll 16")

namespace tokenwire {

constexpr int kLanes = TOKENWIRE_LANES;
constexpr size_t kCacheLine = 64;
#if defined(TOKENWIRE_NEON)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = kLanes == 16 ? 32 : 16;
#endif
#if defined(TOKENWIRE_BFLOAT16_DOT)
constexpr bool kHasBFloat16Dot = true;
#else
constexpr bool kHasBFloat16Dot = false;
#endif
// Whether the sums of dot_int8 are two int16 in each lane, and not one int32.
#if (defined(TOKENWIRE_AVX512) || defined(TOKENWIRE_AVX2)) && !defined(TOKENWIRE_VNNI)
#define TOKENWIRE_SHORT_SUMS
constexpr bool kShortSums = true;
#else
constexpr bool kShortSums = false;
#endif
// The code of dot_int8 for a weight of 0. Only Arm's codes are signed.
#if defined(TOKENWIRE_NEON)
constexpr int kByteZero = 0;
#else
constexpr int kByteZero = 128;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));

struct BFloat16 { uint16_t bits; };
struct Float16 { uint16_t bits; };

template <class To>
TW_INLINE To read(const void* from) {
  To value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// A store avoids memcpy, after which the compiler would read every pointer and size again.
TW_INLINE void store(float* to, Vec value) {
  typedef float Unaligned __attribute__((vector_size(4 * kLanes), aligned(4)));
  *reinterpret_cast<Unaligned*>(to) = value;
}

TW_INLINE Vec load(const float* from) { return read<Vec>(from); }
TW_INLINE Vec splat(float value) { return value - Vec{}; }
TW_INLINE Vec to_floats(Ints values) { return __builtin_convertvector(values, Vec); }

TW_INLINE Vec select(Ints condition, Vec yes, Vec no) {
  return Vec((condition & Ints(yes)) | (~condition & Ints(no)));
}

TW_INLINE float sum_lanes(Vec value) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += value[lane];
  return sum;
}

template <class V>
TW_INLINE V larger(V a, V b) { return a > b ? a : b; }

template <class V>
TW_INLINE V smaller(V a, V b) { return a < b ? a : b; }

// The even lanes of a and then of b, or the odd ones.
template <int kOdd>
TW_INLINE Bits every_other(Bits a, Bits b) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) TW_LAMBDA_INLINE {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, (2 * kLane + kOdd)...);
#else
    return __builtin_shuffle(a, b, Bits{(2 * kLane + kOdd)...});
#endif
  }(std::make_integer_sequence<int, kLanes>{});
}

// Each lane i trades places with lane i ^ kDistance.
template <int kDistance, class V>
TW_INLINE V swapped(V values) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) TW_LAMBDA_INLINE {
    return V{values[kLane ^ kDistance]...};
  }(std::make_integer_sequence<int, kLanes>{});
}

// By shuffles: reading halves through an address would keep the caller's running maximum on the stack.
template <class V>
TW_INLINE auto largest_lane(V values) {
  TW_UNROLL for (int left = kLanes; left > 1; left /= 2) {
    const Bits bits = Bits(values);
    values = larger(V(every_other<1>(bits, bits)), V(every_other<0>(bits, bits)));
  }
  return +values[0];
}

// With kLanes vectors, lane i of the result combines all the lanes of vectors[i].
template <int kCount, class Combine>
TW_INLINE Bits reduce_each(const Bits* vectors, Combine combine) {
  if constexpr (kCount == 1) {
    return *vectors;
  } else {
    const Bits a = reduce_each<kCount / 2>(vectors, combine);
    const Bits b = reduce_each<kCount / 2>(vectors + kCount / 2, combine);
    return combine(every_other<0>(a, b), every_other<1>(a, b));
  }
}

// A table of floats. `stride` is the distance between rows.
struct Rows {
  float* data;
  size_t stride;
  float* operator[](size_t row) const { return data + row * stride; }
  Rows from(size_t row, size_t column = 0) const { return {(*this)[row] + column, stride}; }
};

constexpr int ceil_div(int value, int step) { return (value + step - 1) / step; }
constexpr int round_up(int value, int step) { return ceil_div(value, step) * step; }

}  // namespace tokenwire
