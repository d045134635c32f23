// The arguments of the recurrent layers' ops. Both keep a ring for each slot, in which position p lives at
// offset p % capacity, so that the last few tokens can be taken back.
#pragma once

#include "core.h"

namespace lamina {

constexpr int kMaxStateDim = 512;

// out = activation(bias + the sum over taps of weight * x), each channel by itself.
struct CausalConv {
  const float* x;  // [tokens, channels]
  Index x_stride, channels;
  Batch batch;
  const float* weight;  // [taps, channels]; the last tap is the token's own
  Index taps;
  const float* bias;  // optional
  Activation activation;
  float* history;  // [slots, capacity, channels]: the last inputs
  Index capacity;
  float* out;
};

// For each token and value head: state = decay * state + key * update, and out = query . state.
// With `betas` it is the gated delta rule, and without them Mamba-2: src/lamina/ops/recurrent.py has both.
struct LinearAttention {
  HeadsView queries, keys, values;
  HeadsView time_steps, betas;  // [tokens, value heads, 1]
  Batch batch;
  const float *decay_rates, *time_step_bias, *skip;  // [value heads]; skip is optional
  float min_time_step, max_time_step;
  float* states;  // [slots, capacity, value heads, key dim, value dim]
  Index capacity;
  float* out;
};

}  // namespace lamina
