// The few vector primitives that differ by instruction set. Every kernel is written once, over these.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define TW_INLINE inline __attribute__((always_inline))
#define TW_LAMBDA_INLINE __attribute__((always_inline))
#define TW_UNROLL _Pragma("GCC unroll 16")

namespace tokenwire {

// TOKENWIRE_LANES gives portable code another width, so that any machine can test the 16-lane tiles.
#if defined(TOKENWIRE_LANES)
constexpr int kLanes = TOKENWIRE_LANES;
#elif defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));

struct BFloat16 { uint16_t bits; };
struct Float16 { uint16_t bits; };

template <class To>
TW_INLINE To read(const void* from) {
  To value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

TW_INLINE Vec load(const float* from) { return read<Vec>(from); }
TW_INLINE void store(float* to, Vec value) { std::memcpy(to, &value, sizeof value); }
TW_INLINE Vec splat(float value) { return value - Vec{}; }

#if defined(__AVX512F__)
TW_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
TW_INLINE Bits load_shorts(const void* from) { return Bits(_mm512_cvtepu16_epi32(read<__m256i>(from))); }
TW_INLINE Vec load(const Float16* from) { return _mm512_cvtph_ps(read<__m256i>(from)); }
TW_INLINE Ints load_bytes(const void* from) { return Ints(_mm512_cvtepi8_epi32(read<__m128i>(from))); }
// table[index & 15] in each lane
TW_INLINE Vec look_up(const float* table, Ints index) { return _mm512_permutexvar_ps(__m512i(index), load(table)); }
#elif defined(__AVX2__)
TW_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
TW_INLINE Bits load_shorts(const void* from) { return Bits(_mm256_cvtepu16_epi32(read<__m128i>(from))); }
TW_INLINE Vec load(const Float16* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
TW_INLINE Ints load_bytes(const void* from) {
  return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(from))));
}
TW_INLINE Vec look_up(const float* table, Ints index) {
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(load(table), __m256i(index)),
                          _mm256_permutevar8x32_ps(load(table + 8), __m256i(index)), Vec(Bits(index) << 28));
}
#else
#if defined(__aarch64__) && !defined(TOKENWIRE_LANES)
TW_INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
#else
TW_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
#endif
TW_INLINE Ints load_bytes(const void* from) { return __builtin_convertvector(read<Bytes>(from), Ints); }
TW_INLINE Vec look_up(const float* table, Ints index) {
  Vec values;
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = table[index[lane] & 15];
  return values;
}
TW_INLINE Bits load_shorts(const void* from) { return __builtin_convertvector(read<Shorts>(from), Bits); }
TW_INLINE Vec load(const Float16* from) {
  const Bits half = load_shorts(from);
  const Bits magnitude = (half & 0x7fff) << 13;
  // Scaling moves the exponent's bias, and is right for subnormals too.
  const Bits finite = Bits(Vec(magnitude) * 0x1p112f);
  const Bits not_finite = Bits((half & 0x7c00) == 0x7c00) & 0x7f800000;
  return Vec(finite | not_finite | (half & 0x8000) << 16);
}
#endif

TW_INLINE Vec load(const BFloat16* from) { return Vec(load_shorts(from) << 16); }

TW_INLINE Vec select(Ints condition, Vec yes, Vec no) {
  return Vec((condition & Ints(yes)) | (~condition & Ints(no)));
}

TW_INLINE float sum_lanes(Vec value) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += value[lane];
  return sum;
}

// Narrowing rounds to the nearest even value, as torch does.
TW_INLINE void narrow(float value, float* to) { *to = value; }

TW_INLINE void narrow(float value, BFloat16* to) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  to->bits = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

TW_INLINE void narrow(float value, Float16* to) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7fffffff;
  uint32_t half;
  if (magnitude >= 0x47800000) {  // 65536 and up, or NaN
    half = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
  } else if (magnitude < 0x38800000) {  // subnormal: next to 0.5, a float's last place is 2^-24
    half = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5f) - 0x3f000000;
  } else {
    half = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
  }
  to->bits = half | (bits >> 16 & 0x8000);
}

constexpr int ceil_div(int value, int step) { return (value + step - 1) / step; }
constexpr int round_up(int value, int step) { return ceil_div(value, step) * step; }

}  // namespace tokenwire
