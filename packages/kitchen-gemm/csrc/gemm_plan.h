// Which tile of the portable GEMM runs.
#pragma once

#include <iterator>
#include <string>

#include "gemm_args.h"
#include "kitchen/tile/choice.h"

namespace kitchen {

constexpr int kPortableTileCount = std::size(kGemmTiles);

struct GemmProblem {
  Element element;
  i64 rows, columns, depth_bytes;
  bool has_low_rank = false;

  // As the kernels' names have it.
  std::string kind() const { return has_low_rank ? "low_rank" : kElementNames[int(element)]; }

  ProductSize size(const Hardware& hardware) const {
    // A byte of nibbles takes the time of one INT8 element.
    if (element == Element::i4) return {rows, columns, depth_bytes, Element::i8};
    const bool widened = element == Element::e4m3 && !hardware.family.multiplies(element);
    return {rows, columns, widened ? 2 * depth_bytes : depth_bytes, widened ? Element::f16 : element};
  }
};

// `tile`, or the nearest one that has a kernel for this product.
inline int able_tile(int tile, const GemmProblem& problem, const GemmOutput& output,
                     const Hardware& hardware) {
  const bool has_halves = output.aligned && output.dtype != Dtype::f32;
  if (problem.element == Element::i4) return has_halves && kGemmTiles[tile].rows >= 128 ? 0 : 2;
  if (stores_only_halves(kGemmTiles[tile], problem.size(hardware).element) && !has_halves)
    return kAnyOutputTile;
  const bool has_wide =
      problem.element == Element::i8 && !problem.has_low_rank && hardware.family.multiplies(Element::e4m3);
  return tile == kWideTile && !has_wide ? 0 : tile;
}

// Only a card can tell whether the last two are worth having, so they are left to the tuner.
inline int choose_gemm_tile(const GemmProblem& problem, const Hardware& hardware) {
  return choose_tile(std::span(kGemmTiles).first<4>(), problem.size(hardware), hardware);
}

// Blocks start anywhere in the first 4 KiB. The depth decides, so a view gives the bits of its copy.
inline unsigned stagger_mask(const GemmProblem& problem, const Hardware& hardware) {
  const i64 depth = problem.size(hardware).depth_bytes, period = hardware.family.aliasing_bytes;
  if (!period || !depth || depth % period) return 0;
  return unsigned(lesser<i64>(depth & -depth, 4096) / kStaggerBytes - 1);
}

}  // namespace kitchen
