// The matrix-instruction policy of the target being compiled: `kitchen::Mma`.
//
// One wave computes sums[row][column] += left[row][:] . right[column][:] on 16 rows and 16 columns. An
// operand fragment is 16 rows of 32 bytes, whatever the element type. Every policy has:
//
//   kHasMatrixUnit                 otherwise a product takes 64 instructions or more, and loops are long
//   Left, Right                    the fragments
//   load_left(tile, first, step)   rows `first` to `first + 15` of a SharedTile, bytes 32 * step onward
//   load_right(tile, first, step)
//   right_row(slot)                the operand row, of 16, that a right-hand tile must hold in row `slot`
//   multiply<Element>(sums, left, right)   for each type that `multiplies(element)`
//
// Of the sums a lane holds kLaneRows rows and, in each, the same run of kLaneColumns neighbouring columns.
// Element r * kLaneColumns + c is at row(r), first_column() + c.
//
//   reduce_row(value, combine)     combines one value from each of the lanes that share a row
//   bytes_to_left(first, second)   a left fragment from two neighbouring fragments of sums, each cut down to
//                                  one byte an element, in element order
//   operand_byte(column)           the byte, of 32, where that fragment holds a column: the right operand
//                                  must be stored in the same order
//   halves_to_left(halves)         the same from one fragment of sums, as 16-bit numbers
//   operand_half(column)           the 16-bit element, of 16, where that fragment holds a column
#pragma once

#if defined(KITCHEN_NVIDIA)
#include "kitchen/mma/nvidia.h"
#elif defined(KITCHEN_GFX12)
#include "kitchen/mma/gfx12.h"
#elif defined(KITCHEN_GFX11)
#include "kitchen/mma/gfx11.h"
#elif defined(KITCHEN_GFX10_3)
#include "kitchen/mma/gfx10_3.h"
#else
#error "This GPU family has no matrix policy: add one to kitchen/mma/policy.h"
#endif
