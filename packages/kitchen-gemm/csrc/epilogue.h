// The epilogue of every GEMM: GemmOutput's formula in fp32, rounded once.
#pragma once

#include "gemm_args.h"
#include "kitchen/tile/runs.h"

namespace kitchen {

KITCHEN_DEVICE GemmOutput without_scales(GemmOutput output) {
  output.row_scale = output.column_scale = nullptr;
  output.scale_each_column = false;
  return output;
}

template <int N>
struct GemmEpilogue {
  using Floats = Packed<float, N>;
  using Span = RunSpan<N>;
  using Raw = typename Span::Raw;

  struct Row {
    int index;
    float scale;
  };

  struct RawColumns {
    Raw scale, bias, residual_scale;
  };

  struct Columns {
    Span span;
    Floats scale, bias, residual_scale;
  };

  const GemmOutput& output;
  // A caller that has branched on these passes constants, and the branches below fold away.
  const bool aligned = output.aligned;
  const Dtype dtype = output.dtype;
  const bool has_residual = output.residual;

  KITCHEN_DEVICE Span span(int n) const { return {n, output.columns, aligned}; }

  KITCHEN_DEVICE Row row(int m) const {
    if (!output.row_scale) return {m, 1.0f};
    return {m, output.row_scale[output.scale_each_row ? lesser(m, output.rows - 1) : 0]};
  }

  KITCHEN_DEVICE Floats column_scales(int n) const {
    if (output.scale_each_column) return span(n).read(Dtype::f32, output.column_scale);
    const float scale = output.column_scale ? *output.column_scale : 1.0f;
    Floats scales;
#pragma unroll
    for (int i = 0; i < N; ++i) scales[i] = scale;
    return scales;
  }

  KITCHEN_DEVICE RawColumns fetch_columns(int n) const {
    RawColumns raw = {bit_cast<Raw>(column_scales(n))};
    if (output.bias) raw.bias = span(n).fetch(output.bias_dtype, output.bias);
    if (has_residual && output.residual_scale) {
      raw.residual_scale = span(n).fetch(output.residual_scale_dtype, output.residual_scale);
    } else if (has_residual) {
#pragma unroll
      for (int i = 0; i < N; ++i) raw.residual_scale[i] = bit_cast<u32>(1.0f);
    }
    return raw;
  }

  KITCHEN_DEVICE Columns widen(int n, const RawColumns& raw) const {
    return {span(n), Span::widen(Dtype::f32, raw.scale), Span::widen(output.bias_dtype, raw.bias),
            Span::widen(output.residual_scale_dtype, raw.residual_scale)};
  }

  KITCHEN_DEVICE Columns columns(int n) const { return widen(n, fetch_columns(n)); }

  KITCHEN_DEVICE const u8* residual_row(int m) const {
    return static_cast<const u8*>(output.residual) + row_start(lesser(m, output.rows - 1));
  }

  KITCHEN_DEVICE Raw fetch(const Row& row, const Columns& columns) const {
    return has_residual ? columns.span.fetch(dtype, residual_row(row.index)) : Raw{};
  }

  template <class Sum>
  KITCHEN_DEVICE void store(const Row& row, const Columns& columns, const Raw& residual,
                            const Packed<Sum, N>& sums) const {
    constexpr bool kIntegerSums = Sum(0.5f) == 0;
    if (row.index >= output.rows) return;
    Floats values = bit_cast<Floats>(sums);
    if (!kIntegerSums || dtype != Dtype::f32 || output.row_scale) {
#pragma unroll
      for (int i = 0; i < N; ++i)
        values[i] = fma(float(sums[i]), row.scale * columns.scale[i], columns.bias[i]);
    }
    if (has_residual) {
      const Floats base = Span::widen(dtype, residual);
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = fma(values[i], columns.residual_scale[i], base[i]);
    }
    columns.span.write(dtype, static_cast<u8*>(output.out) + row_start(row.index), values);
  }

  KITCHEN_DEVICE i64 row_start(int m) const { return m * (i64(output.columns) * size_of(dtype)); }
};

}  // namespace kitchen
