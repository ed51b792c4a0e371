// out = sum + bias + residual, in fp32, rounded once.
#pragma once

#include "conv/args.h"
#include "kitchen/tile/runs.h"

namespace kitchen::vae {

// An epilogue for tile/product.h, but for row(): each kernel numbers its pixels in its own way.
template <int N>
struct ConvEpilogue {
  using Span = RunSpan<N>;

  struct Row {
    u8* out;  // null if the pixel is past the end
    const u8* residual;
  };

  struct Columns {
    Span span;
    typename Span::Raw bias;
  };

  const ConvOutput& output;
  const Dtype dtype;
  const bool aligned;

  KITCHEN_DEVICE Row pixel(bool exists, int item, int frame, int y, int x) const {
    return {exists ? output.out.at(item, frame, y, x) : nullptr, output.residual.at(item, frame, y, x)};
  }

  KITCHEN_DEVICE Columns columns(int n) const {
    Columns columns = {{n, output.filters, aligned}};
    if (output.bias) columns.bias = columns.span.fetch(output.bias_dtype, output.bias);
    return columns;
  }

  // A lane reads only what it will write, since the residual may be the output.
  KITCHEN_DEVICE typename Span::Raw fetch(const Row& row, const Columns& columns) const {
    if (!output.residual.data || !row.out || columns.span.first >= output.filters) return {};
    return columns.span.fetch(dtype, row.residual);
  }

  KITCHEN_DEVICE void store(const Row& row, const Columns& columns, const typename Span::Raw& fetched,
                            Packed<float, N> sums) const {
    if (!row.out) return;
    const auto bias = Span::widen(output.bias_dtype, columns.bias), residual = Span::widen(dtype, fetched);
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] = sums[i] + bias[i] + residual[i];
    columns.span.write(dtype, row.out, sums);
  }
};

}  // namespace kitchen::vae
