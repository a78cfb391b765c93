// The first half of an MLP: activation(gate(x)), times up(x) or other factors.
#pragma once

#include "linear/linears.h"
#include "simd/elementwise.h"

namespace tokenwire {

// Multiplies by up(x) if the spec has an `up`, or else by `factors` if there are any.
inline Rows project_gated(Linears& linears, const MlpSpec& spec, Rows x, Buffer& buffer, Rows factors = {}) {
  const Rows inner = buffer.shape(linears.rows(), linears.outputs(spec.gate));
  const int both[] = {spec.gate, spec.up};
  const bool has_up = spec.up != kNoLinear;
  if (has_up) factors = inner;
  linears.project_strips(x, {both, size_t(1 + has_up)}, [&](RowGroup group, int strip, Rows gates) {
    const Rows out = inner.from(group.first, strip * kStrip);
    if (has_up) linears.project_strip(1, group, strip, out);
    for (int row = 0; row < group.count; ++row) {
      for (int i = 0; i < kStrip; i += kLanes) {
        const Vec gate = load(gates[row] + i);
        const Vec factor = factors.data ? load(factors[group.first + row] + strip * kStrip + i) : splat(1.0f);
        store(out[row] + i, spec.limit ? clamped_swiglu(gate, factor, spec.alpha, spec.limit)
                                       : activate(spec.activation, gate) * factor);
      }
    }
  });
  return inner;
}

}  // namespace tokenwire
