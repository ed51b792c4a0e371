// What the INT8 convolution and its quantizers take.
//
// An image's codes are (N, patches down, patches across, patch height + 2, patch width + 2, C), with one
// scale a patch: see kitchen_core/_ops/vae/int8_image.py. A filter's are (R, S, C), with one scale.
#pragma once

#include "conv/args.h"
#include "norm/args.h"

namespace kitchen::vae {

constexpr int kLongestPatchSide = 16;

// Where the patches lie in their image.
struct PatchGrid {
  Divisor down, across;
  int patch_height, patch_width;  // without the pixels around them
  int height, width;
};

struct Int8Scaling {
  PatchGrid grid;
  const float *patch_scales, *filter_scales;
};

// The product's rows are the pixels of each patch in turn, so a large tile reads just one patch.
struct Int8ConvArgs {
  const u8* codes;  // the first tap of the first pixel
  u32 patch_bytes, row_bytes, pixel_bytes;
  u32 window_bytes;  // of one row of taps, which are contiguous
  Divisor patch_height, patch_width;
  Matrix weight;
  unsigned depth_bytes;
  ConvOutput output;
  Dtype dtype;
  Int8Scaling scaling;
  int rows;
  int first_row, tile_rows;  // this launch's share
};

// The kernels' names end in the index. A step of 64 bytes never leaves its pixel.
constexpr TileShape kInt8Tiles[] = {
    {256, 128, 64, 64, 64},
    {128, 64, 64, 64, 32},
};

// A thread quantizes runs of 16 channels, and four lanes hold one group of the rotation.
constexpr int kQuantizerRun = 16, kImageThreads = 256, kFilterThreads = 288;
// Where patches are too few to fill the device, up to this many blocks share one.
constexpr int kMostPatchParts = 16;

struct ImageArgs {
  Volume x;
  AffineArgs affine;
  PatchGrid grid;
  u8* codes;
  float* scales;
  float* maxima;  // [patch][part]
  Divisor runs;   // of a pixel
  Divisor padded_width, parts;
  int rows;                 // pixels that a block holds side by side
  int pixels, part_pixels;  // of a patch with the pixels around it
  int silu;
  int measure, encode;  // blocks that share a patch take one launch for each
  int first_block;
};

struct FilterArgs {
  Filters weight;
  u8* codes;  // (phases, K, R, S, C)
  float* scales;
  int filters, channels;
  int upsample;
};

}  // namespace kitchen::vae
