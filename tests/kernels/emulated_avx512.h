// Included first, this builds the AVX-512 code for a machine that lacks it, over SIMDe's intrinsics.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

#define TOKENWIRE_AVX512
#define TOKENWIRE_LANES 16

#undef _mm512_madd_epi16  // SIMDe 0.7.4 gives this alias the wrong arguments
#define _mm512_madd_epi16 simde_mm512_madd_epi16

#if !defined(_mm512_cvtph_ps)  // older versions of SIMDe have only the narrower form
inline simde__m512 emulated_cvtph_ps(simde__m256i halves) {
  const simde__m256 parts[] = {simde_mm256_cvtph_ps(simde_mm256_extracti128_si256(halves, 0)),
                               simde_mm256_cvtph_ps(simde_mm256_extracti128_si256(halves, 1))};
  return simde_mm512_loadu_ps(parts);
}
#define _mm512_cvtph_ps emulated_cvtph_ps
#endif
