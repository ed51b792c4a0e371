// The epilogue of every GEMM: GemmOutput's formula in fp32, rounded once.
#pragma once

#include "gemm_args.h"
#include "kitchen/tile/runs.h"

namespace kitchen {

template <int N>
struct GemmEpilogue {
  using Floats = Packed<float, N>;
  using Span = RunSpan<N>;

  struct Row {
    int index;
    float scale;
  };

  struct Columns {
    Span span;
    Floats scale;
    typename Span::Raw bias, residual_scale;
  };

  const GemmOutput& output;
  const bool aligned = output.aligned;

  KITCHEN_DEVICE Row row(int m) const {
    if (!output.row_scale) return {m, 1.0f};
    return {m, output.row_scale[output.scale_each_row ? lesser(m, output.rows - 1) : 0]};
  }

  KITCHEN_DEVICE Columns columns(int n) const {
    Columns columns = {{n, output.columns, aligned}};
    if (output.scale_each_column) {
      columns.scale = columns.span.read(Dtype::f32, output.column_scale);
    } else {
      const float scale = output.column_scale ? *output.column_scale : 1.0f;
#pragma unroll
      for (int i = 0; i < N; ++i) columns.scale[i] = scale;
    }
    if (output.bias) columns.bias = columns.span.fetch(output.bias_dtype, output.bias);
    if (output.residual) {
      columns.residual_scale = columns.span.fetch(output.residual_scale_dtype, output.residual_scale);
    }
    return columns;
  }

  KITCHEN_DEVICE typename Span::Raw fetch(const Row& row, const Columns& columns) const {
    if (!output.residual) return {};
    const i64 start = row_start(lesser(row.index, output.rows - 1));
    return columns.span.fetch(output.dtype, static_cast<const u8*>(output.residual) + start);
  }

  template <class Sum>
  KITCHEN_DEVICE void store(const Row& row, const Columns& columns, const typename Span::Raw& residual,
                            const Packed<Sum, N>& sums) const {
    if (row.index >= output.rows) return;
    Floats values = bit_cast<Floats>(sums);
    if (output.row_scale || Sum(0.5f) != 0) {
      const Floats bias = Span::widen(output.bias_dtype, columns.bias);
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = fma(float(sums[i]), row.scale * columns.scale[i], bias[i]);
    }
    if (output.residual) {
      const Floats base = Span::widen(output.dtype, residual);
      const Floats scale = Span::widen(output.residual_scale_dtype, columns.residual_scale);
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = fma(values[i], scale[i], base[i]);
    }
    columns.span.write(output.dtype, static_cast<u8*>(output.out) + row_start(row.index), values);
  }

  KITCHEN_DEVICE i64 row_start(int m) const { return m * (i64(output.columns) * size_of(output.dtype)); }
};

}  // namespace kitchen
