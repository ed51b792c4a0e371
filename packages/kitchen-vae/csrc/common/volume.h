// A tensor with channels last, as launchers describe it to kernels.
#pragma once

#include "kitchen/types.h"

namespace kitchen::vae {

// The channels of a pixel are contiguous. If their number is a multiple of 8, they are aligned to 16 bytes.
struct Volume {
  u8* data;
  i64 batch_bytes, frame_bytes, row_bytes, pixel_bytes;

  KITCHEN_SHARED_CODE u8* at(int item, int frame, int row, int column) const {
    return data + (item * batch_bytes + frame * frame_bytes + row * row_bytes + column * pixel_bytes);
  }
};

}  // namespace kitchen::vae
