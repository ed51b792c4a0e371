// The quantized form of Q, K and V, and the arguments of the attention kernels.
//
// All is cut into tiles of 64 rows, head by head. A tile is a matrix of bytes stored as 8 x 16 patches, row
// of patches after row of patches, which has no bank conflicts on any family.
//
//   Q  64 x D signed codes, balanced and rotated. One scale a row, which includes scale * log2(e).
//   K  64 x D signed codes, centred, balanced and rotated. Key i is in row slot_of(i), and has scale i / 4 %
//   4
//      of the tile's four. The scales are negative if any of its keys has a bias or is set apart.
//   V  D x 64 codes plus 128, transposed, channel c in row slot_of(c). One middle and one step a channel.
//
// A few keys of a head may be set apart: those whose values are far larger than the rest, and sinks whose
// values are small. They are zero in the tiles, have 16 bits an element, and are added after the loop.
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
constexpr int kMostApart = kWaveSize;
// How much a key needs to be set apart, from 0 (not at all) up.
constexpr int kLevels = 4;
// The unit of the second code of a key that is set apart.
constexpr float kFineCodes = 254;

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
  float* value_scale;  // the middles, then the steps
  u32* value_sums;     // of the tiles' bytes of V, and then the number of keys in them, padded to four
};

// Of each key head, kMostApart of each.
struct Apart {
  int* keys;  // counted from 1, in ascending order, then 0
  float* scales;
  i8* codes;    // a tile: key i is row i plus row kMostApart + i divided by kFineCodes
  u16* values;  // bf16
};

// Of each key head, the keys that ask to be set apart.
struct Candidates {
  float usual_size;    // of a value: the sum of its magnitudes
  float strong_score;  // the least best_score() of a sink
  u32 counts[kLevels - 1];
  int keys[kLevels - 1][kMostApart];  // the first to ask
};

// What a sample of a key head's rows says of the rest, and what the tiles then add to that.
struct Survey {
  // Q and K are balanced by the first two, whose product is 1. The moments of Q include scale * log2(e). The
  // last is each level's largest V and largest -V, encoded.
  enum Vector { kKeyFactor, kQueryFactor, kMeanQuery, kQueryVariance, kMeanKey, kExtremes };
  static constexpr int kVectors = kExtremes + 2 * kLevels;

  float* vectors;
  Candidates* candidates;

  KITCHEN_SHARED_CODE float* vector(i64 head, int which, int dim) const {
    return vectors + (head * kVectors + which) * dim;
  }
};

// Of each block. Sol-Attn alone has the last two.
struct Summaries {
  u32* counts;       // three bytes: how many keys have weight, how many are live, and whether one is faint
  float* key_means;  // [head][D / 4][block][4]
  float* value_means;
  float* centroids;  // mean queries, times scale * log2(e)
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
  Survey survey;
  Apart apart;  // null: none
  View stash;   // where `summarize` keeps a copy of V, by its true rows. May be null.
  // Pooled values are small beside V's step. So each head is packed twice, rounded a quarter of a step down
  // and up, and the two copies' mean has half the error.
  bool twice;
};

struct SurveyArgs {
  PrepareArgs source;
  Mask key_mask;
  const float* given_centre;
  int dim;
};

struct MeasureArgs {
  Statistics statistics;
  Summaries summaries;
  Survey survey;
  Apart apart;
  int dim, blocks;
  const float* given_centre;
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
  u32* apart;   // which of the keys that are set apart the block attends to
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
  const int* apart_keys;
  bool attends_all_apart;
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
  Apart apart;
  Extent q_extent, k_extent;
  int channels;
  Mask only_rows;  // bools, for the rows to store. Null: all.
  Mask mask;       // where it depends on the head or the row. Rows are aligned to, and padded to, 4 elements.
  Routes routes;   // null lists: every tile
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
  const int* apart_keys;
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
