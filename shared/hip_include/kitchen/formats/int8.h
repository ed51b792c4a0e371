// INT8 scales: kitchen_core/_ops/common/codes.py, operation for operation.
#pragma once

#include "kitchen/platform/pack_i8.h"

namespace kitchen {

constexpr float kNan = __builtin_nanf("");

KITCHEN_DEVICE bool is_finite(float x) { return fabs(x) < kInfinity; }
KITCHEN_DEVICE float finite_or_nan(float x) { return is_finite(x) ? x : kNan; }

KITCHEN_DEVICE float scale_for(float largest) {
  return is_finite(largest) ? fmax(largest / 127.0f, 1e-30f) : kNan;
}

struct MaxMagnitude {
  KITCHEN_DEVICE float operator()(float a, float b) const { return max_magnitude(a, b); }
};

}  // namespace kitchen
