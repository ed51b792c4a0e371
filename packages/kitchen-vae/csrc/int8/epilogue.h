// out = sum * (the patch's scale * the filter's scale) + bias + residual, in fp32, rounded once.
#pragma once

#include "conv/epilogue.h"
#include "int8/args.h"

namespace kitchen::vae {

template <int N>
struct Int8Epilogue {
  using Plain = ConvEpilogue<N>;
  using Span = RunSpan<N>;

  struct Row : Plain::Row {
    float scale;
  };

  struct Columns : Plain::Columns {
    Packed<float, N> scales;
  };

  const Plain plain;
  const Int8Scaling& scaling;

  // Pixel (y, x) of a patch. The last patches may reach past the image.
  KITCHEN_DEVICE Row pixel(bool exists, u32 patch, int, int y, int x) const {
    const PatchGrid& grid = scaling.grid;
    u32 item = patch;
    x += grid.across.take(item) * grid.patch_width;
    y += grid.down.take(item) * grid.patch_height;
    return {plain.pixel(exists && y < grid.height && x < grid.width, item, 0, y, x),
            scaling.patch_scales[patch]};
  }

  KITCHEN_DEVICE Columns columns(int n) const {
    const auto columns = plain.columns(n);
    return {columns, columns.span.read(Dtype::f32, scaling.filter_scales)};
  }

  KITCHEN_DEVICE typename Span::Raw fetch(const Row& row, const Columns& columns) const {
    return plain.fetch(row, columns);
  }

  KITCHEN_DEVICE void store(const Row& row, const Columns& columns, const typename Span::Raw& fetched,
                            const Packed<i32, N>& sums) const {
    if (!row.out) return;
    auto values = Span::widen(plain.output.bias_dtype, columns.bias);
    const auto residual = Span::widen(plain.dtype, fetched);
#pragma unroll
    for (int i = 0; i < N; ++i)
      values[i] = fma(float(sums[i]), row.scale * columns.scales[i], values[i]) + residual[i];
    columns.span.write(plain.dtype, row.out, values);
  }
};

}  // namespace kitchen::vae
