// The quantized form of Q, K and V, and the arguments of the attention kernels.
//
// All is cut into tiles of 64 rows, head by head. A tile is a matrix of bytes stored as 8 x 16 patches, row
// of patches after row of patches, which has no bank conflicts on any family.
//
//   Q  64 x D signed codes, rotated. One scale a row, which includes scale * log2(e).
//   K  64 x D signed codes, centred and rotated. Key i is in row slot_of(i), and has scale i / 4 % 4 of the
//      tile's four. The scales are negative if any of its keys has a bias.
//   V  D x 64 codes plus 128, transposed, channel c in row slot_of(c). One middle and one step a channel.
//
// Scores and biases are in log2 units. A key that is masked or absent has the bias -inf.
// kitchen_core/_ops/attn/attention_tiles.py reads and writes the same format.
#pragma once

#include "common/views.h"

namespace kitchen::attention {

constexpr int kTile = 64;
constexpr int kScalesPerTile = 4;
constexpr int kPrepareThreads = 256;
constexpr int kStatisticsThreads = 512;
constexpr int kRouteWaves = 4;
constexpr int kRouteRows = 4;  // query blocks to a wave
constexpr int kTokenBins = 128;

KITCHEN_SHARED_CODE int patch_offset(unsigned row, unsigned byte, int row_bytes) {
  return row / 8 * 8 * row_bytes + byte / 16 * 128 + row % 8 * 16 + byte % 16;
}

// The order in which NVIDIA's instructions give a lane four neighbours.
KITCHEN_SHARED_CODE int slot_of(int index) { return (index & ~14) | (index & 12) >> 1 | (index & 2) << 2; }

// A wave takes 16 query rows and at most 128 output channels.
KITCHEN_SHARED_CODE int loop_threads(int dim, int rows) { return rows / 16 * ceil_div(dim, 128) * kWaveSize; }

// One side of the product: the queries, or the keys and values.
struct Extent {
  int heads, rows;
  KITCHEN_SHARED_CODE int tiles() const { return (rows + kTile - 1) / kTile; }
};

struct Queries {
  i8* codes;
  float* scales;
  float* shifts;  // [head][source row]: what centring the keys took from the scores. May be null.
};

struct Keys {
  i8* codes;
  u8* values;
  float* scales;
  float* bias;  // [batch][key] for the caller's keys
};

// Of each key head, D numbers each.
struct Statistics {
  float* centre;       // subtracted from the keys before they are quantized
  float* variance;     // of the blocks' means
  float* drift;        // the mean of the blocks' means, less the centre, rotated. Null if they are equal.
  float* value_scale;  // the middles, then the steps. Until `measure` has run: the encoded extremes.
};

// Of each block. Sol-Attn alone has the last two.
struct Summaries {
  u32* counts;       // how many keys have weight, and from bit 8 how many are live
  float* key_means;  // [head][D / 4][block][4]
  float* value_means;
  float* centroids;  // mean queries, times scale * log2(e)
};

struct ClearArgs {
  Mask key_mask;
  const int* block_len;
  float* bias;
  u32* extremes;
  i64 bias_count, extreme_count;
  int keys;
};

struct PrepareArgs {
  View q, k, v;  // row 0 of each is the first row of tile `first_tile`
  Extent q_extent, k_extent;
  int batch, channels;
  int first_tile, q_tiles, k_tiles;  // what this launch covers
  const int* order;                  // [head][position] -> source row, or null
  const int* block_len;
  float score_scale;
  Queries queries;
  Keys keys;
  Statistics statistics;
  Summaries summaries;
  const float* given_steps;  // V's steps around a middle of 0, in place of the measured ones
  // Pooled values are small beside V's step. So each head is packed twice, rounded a quarter of a step down
  // and up, and the two copies' mean has half the error.
  bool twice;
};

struct MeasureArgs {
  Statistics statistics;
  Summaries summaries;
  int dim, blocks;
  const float* given_centre;
  const float* given_steps;
  float* next_centre;  // the mean key and 1.1 * absmax(V) / 127, for the next denoising step; may be null
  float* next_steps;
};

// For reordered rows: each block as one key, one value and a bias.
struct PoolArgs {
  PrepareArgs source;
  float* mean_queries;
  float* keys;
  float* values;
  float* bias;  // [head][copy][block, padded to 64]
};

// What the blocks outside the exact set amount to, for each query block.
struct Tail {
  float* values;
  float* weights;  // log2
};

struct Routes {
  u16* lists;   // [query block][key blocks]
  int* counts;  // how many of each list are in use
  u32* bitmap;  // the same sets, padded with ones to 64 bits. With token_aug a pair's union is in its first
                // row.
};

// token_aug, for each pair of query blocks.
struct Tokens {
  float* centroids;
  float* floors;  // the score at which the first bin starts
  u32* histograms;
  u32* counts;
  u32* admitted;  // [pair][budget], in no order
  int budget;
};

// The order in which the pairs of query blocks are attended. Those that hold a query sink take many times as
// long as the rest, so all heads' go first: started last, one would keep the whole GPU waiting.
struct Schedule {
  u32 heads, pairs, first_long, long_pairs;

  struct Entry {
    u32 head, pair;
  };

  KITCHEN_SHARED_CODE Entry at(u32 rank) const {
    const bool is_long = rank < heads * long_pairs;
    const u32 each = is_long ? long_pairs : pairs - long_pairs,
              index = is_long ? rank : rank - heads * long_pairs;
    const u32 pair = index % each;
    return {index / each, pair + (is_long ? first_long : pair < first_long ? 0 : long_pairs)};
  }
};

struct RouteArgs {
  Summaries summaries;
  const float* variance;
  Routes routes;  // null lists: pool every block, without counts, for the coarse gate
  Tail tail;      // null: none
  Tokens tokens;
  int dim, q_blocks, k_blocks;
  float tau;
  int top_count;  // -1: route by the threshold
  int band_before, band_after;
  int sinks[4];
  i64 first_group, groups;
};

struct AttendArgs {
  Queries queries;
  Keys keys;
  Statistics statistics;
  Extent q_extent, k_extent;
  int channels;
  Mask mask;      // where it depends on the head or the row. Rows are aligned to, and padded to, 4 elements.
  Routes routes;  // null lists: every tile
  Schedule schedule;  // With lists, blocks 2 n and 2 n + 1 take its n-th pair.
  Tail tail;
  // Further tiles: the admitted tokens of the schedule's pairs from `first_pair` on, or else each head's
  // pooled blocks.
  Keys extra;
  int extra_tiles;
  const u32* token_counts;
  i64 first_pair;
  const int* order;
  const float* coarse;
  View gate, out;
  float* lse;
  i64 first_block;
};

// The pairs' centroids as queries, against a stretch of the keys.
struct TokenArgs {
  Queries queries;
  Keys keys;
  Statistics statistics;
  Tokens tokens;
  const u32* bitmap;
  Tail parts;  // [pair][stretch]
  Tail tail;
  Keys extra;
  Schedule schedule;
  int dim, heads, q_blocks, k_blocks, stretches;
  bool counting;
  i64 first;
};

}  // namespace kitchen::attention
