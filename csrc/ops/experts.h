// The arguments of a mixture of experts.
#pragma once

#include "core.h"

namespace lamina {

enum class Score { softmax, sigmoid, sqrtsoftplus };
constexpr int kMaxExperts = 1 << 15;

struct Route {
  const float* logits;  // [tokens, experts]
  Index tokens, experts, top_k;
  Score score;
  const float* bias;         // optional, [experts]: it sways the choice, but not the weights
  Index groups, top_groups;  // Only the groups whose two best scores add up highest are chosen from.
  bool normalise;
  float scale;
  const std::int32_t* forced;  // optional, [tokens, top_k]: replaces the choice
  std::int32_t* choices;       // [tokens, top_k]
  float* weights;              // [tokens, top_k]
};

// out = sum of weight * down(up(x)) over each token's choices, + residual
struct Experts {
  const float* x;  // [tokens, hidden]
  Index tokens, top_k;
  const std::int32_t* choices;
  const float* weights;
  Index first;       // The index of the first expert that is here. A choice of one that is not adds nothing.
  bool weigh_input;  // The weight multiplies x instead.
  Linear up, down;   // Over rows sorted by expert, with a group for each expert.
  float* sorted;     // [tokens * top_k, hidden]: up's x
  std::int32_t *offsets, *places;  // [experts + 2], and [tokens, top_k]: each choice's sorted row
  const float* residual;           // optional
  float* out;
};

}  // namespace lamina
