// Which keys 8 bits serve badly. kitchen_core/_ops/attn/attention_survey.py has the same rules.
//
// V has one step a channel. A large value coarsens it for all, and a small one drowns in it, which shows if
// its key is a sink. Each kind asks to be set apart, at a level from 1 to 3. The bounds are estimates: a key
// just under them adds about as much error as 8 bits have anyway.
#pragma once

#include "int8/args.h"
#include "kitchen/platform.h"

namespace kitchen::attention {

// The score that a key's keenest queries give it, from the mean and the variance of its scores.
KITCHEN_DEVICE float best_score(float mean, float variance) { return fma(2.0f, fast_sqrt(variance), mean); }

// How far above the usual score a sink is: it outweighs a 64th of the keys, and at least four.
KITCHEN_DEVICE float strong_lead(int keys) { return fast_log2(fmax(keys / 64.0f, 4.0f)); }

// `size` is a value's, in usual ones.
KITCHEN_DEVICE bool is_small(float size) { return size < 0.5f; }
KITCHEN_DEVICE int level_of_value(float size) {
  return size < kInfinity ? (size >= 4) + (size >= 16) + (size >= 64) : 0;
}

// `excess` is a key's best score, less the least of a sink.
KITCHEN_DEVICE int level_of_sink(float excess) { return (excess >= 0) + (excess >= 3) + (excess >= 6); }

}  // namespace kitchen::attention
