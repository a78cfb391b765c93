// The few primitives that differ by instruction set. Every kernel is written once, over these.
//
//   fma           a * b + c
//   load          float16 to float32
//   dot_int16     each lane's two int16 products, added to its int32 sum
//   dot_int8      each lane's four products of an int8 and a code, added to its sums; see kShortSums
//   scaled_sums   those sums times a 15-bit integer, which `multiplier` has prepared
//   dot_bfloat16  the same for bfloat16 and a float32 sum; used only where it is an instruction
//   store_bytes   each lane's int32 as an int8, which it must fit
//   look_up       table[index], within each 16 bytes
//   zip           the bytes of a and b in turn, from the first or the second half of each 16 bytes
#pragma once

#include <bit>

#include "vectors.h"

namespace tokenwire {

// Keeps integer sums in the order that is written. The compiler would regroup them, and run out of registers.
// This is a macro because a function makes GCC copy sums between registers; see benchmarks/instructions.py.
#if defined(__AVX512F__) || defined(TOKENWIRE_AVX2)
#define TW_KEEP_ORDER(sums) asm("" : "+v"(sums))
#else
#define TW_KEEP_ORDER(sums)  // an emulated vector fits no register
#endif

#if defined(TOKENWIRE_AVX512)

TW_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
TW_INLINE Vec load(const Float16* from) { return _mm512_cvtph_ps(read<__m256i>(from)); }
TW_INLINE Ints dot_int16(Bits a, Bits b, Ints sums) {
#if defined(TOKENWIRE_VNNI)
  return Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
#else
  sums += Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
  TW_KEEP_ORDER(sums);
  return sums;
#endif
}
#if defined(TOKENWIRE_VNNI)
TW_INLINE Ints dot_int8(Bits x, Bits codes, Ints sums) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes), __m512i(x)));
}
#else
TW_INLINE Ints dot_int8(Bits x, Bits codes, Ints sums) {
  sums = Ints(_mm512_add_epi16(__m512i(sums), _mm512_maddubs_epi16(__m512i(codes), __m512i(x))));
  TW_KEEP_ORDER(sums);
  return sums;
}
#endif
TW_INLINE void store_bytes(void* to, Ints values) {
  _mm_storeu_si128(static_cast<__m128i*>(to), _mm512_cvtsepi32_epi8(__m512i(values)));
}
TW_INLINE Bytes look_up(Bytes table, Bytes index) { return Bytes(_mm512_shuffle_epi8(__m512i(table), __m512i(index))); }
TW_INLINE Bits zip(Bytes a, Bytes b, int half) {
  return Bits(half ? _mm512_unpackhi_epi8(__m512i(a), __m512i(b)) : _mm512_unpacklo_epi8(__m512i(a), __m512i(b)));
}

#elif defined(TOKENWIRE_AVX2)

TW_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
TW_INLINE Vec load(const Float16* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
#if defined(TOKENWIRE_VNNI)
TW_INLINE Ints dot_int16(Bits a, Bits b, Ints sums) {
  return Ints(_mm256_dpwssd_avx_epi32(__m256i(sums), __m256i(a), __m256i(b)));
}
TW_INLINE Ints dot_int8(Bits x, Bits codes, Ints sums) {
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(codes), __m256i(x)));
}
#else
TW_INLINE Ints dot_int16(Bits a, Bits b, Ints sums) {
  sums += Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
  TW_KEEP_ORDER(sums);
  return sums;
}
TW_INLINE Ints dot_int8(Bits x, Bits codes, Ints sums) {
  sums = Ints(_mm256_add_epi16(__m256i(sums), _mm256_maddubs_epi16(__m256i(codes), __m256i(x))));
  TW_KEEP_ORDER(sums);
  return sums;
}
#endif
TW_INLINE void store_bytes(void* to, Ints values) {
  const __m128i low = _mm256_castsi256_si128(__m256i(values)), high = _mm256_extracti128_si256(__m256i(values), 1);
  const __m128i shorts = _mm_packs_epi32(low, high);
  _mm_storel_epi64(static_cast<__m128i*>(to), _mm_packs_epi16(shorts, shorts));
}
TW_INLINE Bytes look_up(Bytes table, Bytes index) { return Bytes(_mm256_shuffle_epi8(__m256i(table), __m256i(index))); }
TW_INLINE Bits zip(Bytes a, Bytes b, int half) {
  return Bits(half ? _mm256_unpackhi_epi8(__m256i(a), __m256i(b)) : _mm256_unpacklo_epi8(__m256i(a), __m256i(b)));
}

#elif defined(TOKENWIRE_NEON)

TW_INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
TW_INLINE Vec load(const Float16* from) { return vcvt_f32_f16(read<float16x4_t>(from)); }
TW_INLINE Ints dot_int16(Bits a, Bits b, Ints sums) {
  sums = vmlal_s16(sums, vmovn_s32(int32x4_t(a)), vmovn_s32(int32x4_t(b)));
  return vmlal_s16(sums, vshrn_n_s32(int32x4_t(a), 16), vshrn_n_s32(int32x4_t(b), 16));
}
#if defined(TOKENWIRE_DOTPROD)
TW_INLINE Ints dot_int8(Bits x, Bits codes, Ints sums) { return vdotq_s32(sums, int8x16_t(codes), int8x16_t(x)); }
#else
TW_INLINE Ints dot_int8(Bits x, Bits codes, Ints sums) {
  const auto a = int8x16_t(x), b = int8x16_t(codes);
  return vpadalq_s16(sums, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
}
#endif
TW_INLINE void store_bytes(void* to, Ints values) {
  const int16x4_t shorts = vmovn_s32(values);
  const int8x8_t bytes = vmovn_s16(vcombine_s16(shorts, shorts));
  std::memcpy(to, &bytes, kLanes);
}
TW_INLINE Bytes look_up(Bytes table, Bytes index) { return vqtbl1q_u8(table, index); }
TW_INLINE Bits zip(Bytes a, Bytes b, int half) { return Bits(half ? vzip2q_u8(a, b) : vzip1q_u8(a, b)); }

#else

TW_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
TW_INLINE Vec load(const Float16* from) {
  const Bits half = __builtin_convertvector(read<Halves>(from), Bits);
  // Scaling moves the exponent's bias, and is right for subnormals too.
  const Bits finite = Bits(Vec((half & 0x7fff) << 13) * 0x1p112f);
  const Bits not_finite = Bits((half & 0x7c00) == 0x7c00) & 0x7f800000;
  return Vec(finite | not_finite | (half & 0x8000) << 16);
}
TW_INLINE Ints dot_int16(Bits a, Bits b, Ints sums) {
  return sums + (Ints(a << 16) >> 16) * (Ints(b << 16) >> 16) + (Ints(a) >> 16) * (Ints(b) >> 16);
}
__attribute__((noinline, const)) inline Ints dot_int8(Bits x, Bits codes, Ints sums) {
  for (int shift = 0; shift < 32; shift += 8) sums += (Ints(x << shift) >> 24) * Ints(codes << shift >> 24);
  return sums;
}
TW_INLINE void store_bytes(void* to, Ints values) {
  for (int lane = 0; lane < kLanes; ++lane) static_cast<int8_t*>(to)[lane] = int8_t(values[lane]);
}
__attribute__((noinline, const)) inline Bytes look_up(Bytes table, Bytes index) {
  Bytes found;
  for (int at = 0; at < 4 * kLanes; ++at) found[at] = table[at / 16 * 16 + index[at]];
  return found;
}
__attribute__((noinline, const)) inline Bits zip(Bytes a, Bytes b, int half) {
  Bytes zipped;
  for (int at = 0; at < 4 * kLanes; ++at) zipped[at] = (at % 2 ? b : a)[at / 16 * 16 + half * 8 + at % 16 / 2];
  return Bits(zipped);
}

#endif

#if defined(TOKENWIRE_SHORT_SUMS)
// A lane's sums are two int16, and the instruction that adds them multiplies for free.
TW_INLINE float multiplier(int value) { return std::bit_cast<float>(value << 16 | value); }
TW_INLINE Vec scaled_sums(Ints sums, const float* by) {
  return to_floats(dot_int16(Bits(sums), read<uint32_t>(by) - Bits{}, Ints{}));
}
#else
TW_INLINE float multiplier(int value) { return float(value); }
TW_INLINE Vec scaled_sums(Ints sums, const float* by) { return to_floats(sums) * *by; }
#endif

// One of the two bfloat16 values in each lane.
TW_INLINE Vec widen(Bits pairs, int part) { return Vec(part ? pairs & 0xffff0000 : pairs << 16); }

TW_INLINE Vec dot_bfloat16(Bits a, Bits b, Vec sums) {
#if defined(TOKENWIRE_AVX512) && defined(TOKENWIRE_BFLOAT16_DOT)
  return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(b));
#else
  return fma(widen(a, 0), widen(b, 0), fma(widen(a, 1), widen(b, 1), sums));
#endif
}

}  // namespace tokenwire
