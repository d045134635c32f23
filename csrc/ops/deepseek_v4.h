// The arguments of DeepSeek-V4's ops: KV compression, its indexer, and hyper-connections.
#pragma once

#include "core.h"

namespace lamina {

// Compresses each span of `ratio` tokens into one cache entry, as soon as its last token arrives.
struct Compress {
  const float* x;  // [tokens, 2, 1 + overlap, dim]: values, then gates
  Index x_stride;
  Batch batch;
  Index ratio;
  // An entry also covers the span before its own. It takes part 0 of those tokens, and part 1 of its own.
  bool overlap;
  const float* position_bias;  // [ratio, 1 + overlap, dim], added to the gates
  const float* norm_weight;
  float eps;
  const float* frequencies;  // [pairs]: RoPE on the last channels, at the position of the span's first token
  Index pairs;
  float rope_scale;
  // [slots, pending_capacity, 2, 1 + overlap, dim]: a ring buffer of the tokens that later entries need
  float* pending;
  Index pending_capacity;
  KVTensor entries;
};

// For each token, the `top_k` visible entries with the highest sum over heads of weight * relu(query .
// entry).
struct IndexerTopK {
  HeadsView queries;
  const float* weights;  // [tokens, heads]
  Index weight_stride;
  Batch batch;
  KVTensor entries;
  Index ratio, top_k;
  float* scores;      // a workspace, [threads, entries.capacity]
  std::int32_t* out;  // [tokens, top_k], ascending, padded with -1
};

// Turns a token's logits into the weights that mix its residual streams into a sublayer's input (pre), spread
// the sublayer's output over the streams (post), and mix the streams with each other (comb).
struct HyperConnectionWeights {
  const float* logits;  // [tokens, (2 + streams) * streams], or [tokens, streams] when only `pre` is given
  Index tokens, streams, sinkhorn_iterations;
  const float* bias;    // shaped like one token's logits
  const float* scales;  // one each for pre, post and comb
  float eps;
  float *pre, *post;  // each [tokens, streams]
  float* comb;        // [tokens, to stream, from stream]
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
