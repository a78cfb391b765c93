// The vector types, as wide as the instruction set that this build is for.
#pragma once

#include <cstdint>
#include <cstring>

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
#if defined(__AVX512VNNI__)
#define TOKENWIRE_VNNI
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

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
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

// Not memcpy, after which the compiler would read every pointer and size again.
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

template <class V>
TW_INLINE auto largest_lane(V values) {
  auto largest = values[0];
  for (int lane = 1; lane < kLanes; ++lane) largest = larger(values[lane], largest);
  return largest;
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
