// The arguments of a mixture of experts.
#pragma once

#include "core.h"

namespace lamina {

enum class Score { softmax, sigmoid, sqrtsoftplus };
constexpr int kMaxExperts = 1 << 15;

// The router: each token's top-k experts, and their weights.
struct Route {
  const float* logits;  // [tokens, experts]
  Index tokens, experts, top_k;
  Score score;
  const float* bias;  // optional, [experts]: added to the scores for the selection, but not for the weights
  // Experts come only from the `top_groups` expert groups with the highest sum of their two best scores.
  Index groups, top_groups;
  bool renormalize;  // A token's weights sum to `scale`.
  float scale;
  const float* expert_scales;     // optional, [experts]: they multiply the weights after that
  const std::int32_t* fixed_ids;  // optional, [tokens, top_k]: replaces the selection
  std::int32_t* topk_ids;         // [tokens, top_k]
  float* topk_weights;            // [tokens, top_k]
};

// The fused MoE: out = residual + the sum over each token's experts of weight * down(gate_up(x))
struct Experts {
  const float* x;  // [tokens, hidden]
  Index tokens, top_k;
  const std::int32_t* topk_ids;
  const float* topk_weights;
  // This rank holds gate_up.groups experts, from this one on. Any other expert adds nothing.
  Index first_expert;
  bool weights_on_input;      // The weight multiplies an expert's input, not its output.
  Linear gate_up, down;       // Grouped matmuls over the sorted rows, with a group for each expert.
  float* sorted;              // [tokens * top_k, hidden]: gate_up's x, the tokens sorted by expert
  std::int32_t* offsets;      // [experts + 2]: the offsets of both matmuls, and one more for the sort
  std::int32_t* sorted_rows;  // [tokens, top_k]: the row in `sorted`, or -1 for another rank's expert
  const float* residual;      // optional
  float* out;
};

}  // namespace lamina
