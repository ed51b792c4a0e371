// Which tile of the portable GEMM runs.
#pragma once

#include <iterator>

#include "gemm_args.h"
#include "kitchen/tile/choice.h"

namespace kitchen {

constexpr int kPortableTileCount = std::size(kGemmTiles);

struct GemmProblem {
  Element element;
  i64 rows, columns, depth_bytes;

  ProductSize size(const Hardware& hardware) const {
    const bool widened = element == Element::e4m3 && !hardware.family.multiplies(element);
    return {rows, columns, widened ? 2 * depth_bytes : depth_bytes, widened ? Element::f16 : element};
  }
};

inline int choose_gemm_tile(const GemmProblem& problem, const Hardware& hardware) {
  return choose_tile(kGemmTiles, problem.size(hardware), hardware);
}

}  // namespace kitchen
