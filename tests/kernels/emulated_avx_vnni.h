// Included first, this builds the AVX-VNNI code for a machine that has only AVX2. It is fast enough to serve with:
//   CXX="g++ -include $PWD/tests/kernels/emulated_avx_vnni.h" tokenwire-server ...
#pragma once

#include <immintrin.h>

#define TOKENWIRE_VNNI

inline __m256i emulated_dpwssd(__m256i sums, __m256i a, __m256i b) {
  return _mm256_add_epi32(sums, _mm256_madd_epi16(a, b));
}

inline __m256i emulated_dpbusd(__m256i sums, __m256i codes, __m256i x) {
  const __m256i even_codes = _mm256_and_si256(codes, _mm256_set1_epi16(255));
  sums = emulated_dpwssd(sums, even_codes, _mm256_srai_epi16(_mm256_slli_epi16(x, 8), 8));
  return emulated_dpwssd(sums, _mm256_srli_epi16(codes, 8), _mm256_srai_epi16(x, 8));
}

#define _mm256_dpwssd_avx_epi32 emulated_dpwssd
#define _mm256_dpbusd_avx_epi32 emulated_dpbusd
