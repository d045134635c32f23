// The arguments of DeepSeek-V4's ops: compressed attention, its indexer, and hyper-connections.
#pragma once

#include "core.h"

namespace lamina {

// Pools each `rate` tokens into one entry, as soon as the last of them arrives.
struct Compress {
  const float* x;  // [tokens, 2, 1 + overlap, dim]: values, then gates
  Index x_stride;
  Placement placement;
  Index rate;
  bool overlap;  // An entry also pools the group before its own, through the first part of each token.
  const float* position_bias;  // [rate, 1 + overlap, dim]
  const float* norm_weight;
  float eps;
  const float* frequencies;  // [pairs]: the last channels turn, by the position of the group's first token
  Index pairs;
  float rope_scale;
  float* recent;  // [rows, slots, like a token of x]: a ring of the tokens that are still to be pooled
  Index slots;
  Store entries;
};

// For each token, the `top_k` finished entries with the highest sum of weight * relu(query . entry).
struct PickEntries {
  Heads queries;
  const float* weights;  // [tokens, heads]
  Index weight_stride;
  Placement placement;
  Store entries;
  Index rate, top_k;
  float* scores;      // [threads, entries.slots]
  std::int32_t* out;  // [tokens, top_k], ascending, and then -1 where there are too few
};

// From a token's raw numbers to the weights that read, write and blend its residual streams.
struct StreamWeights {
  const float* raw;  // [tokens, (2 + streams) * streams], or [tokens, streams] when only `read` is given
  Index tokens, streams, rounds;
  const float *bias, *gains;  // like a token of raw, and one for each result
  float eps;
  float *read, *write, *blend;  // [tokens, streams] twice, and [tokens, to, from]
};

// out[token] = weights[token] @ x[token] + residual[token]
struct MixStreams {
  const float* weights;  // [tokens, outputs, inputs]
  const float* x;        // [tokens, inputs, width]
  Index tokens, outputs, inputs, width;
  const float* residual;  // optional
  float* out;
};

}  // namespace lamina
