// The router of a mixture of experts.
#include <numeric>

#include "ops/moe.h"
#include "vector_math.h"

namespace lamina::LAMINA_ISA {
namespace {

constexpr float kRemoved = -__builtin_inff();
static_assert(3 * kMaxExperts <= kScratchFloats);

void compute_scores(Score score, const float* logits, Index count, float* scores) {
  if (score == Score::sqrtsoftplus) {
    for (Index i = 0; i < count; ++i) {
      const float softplus = logits[i] > 20 ? logits[i] : __builtin_log1pf(__builtin_expf(logits[i]));
      scores[i] = __builtin_sqrtf(softplus);
    }
    return;
  }
  const float max_logit = *std::max_element(logits, logits + count);
  for (Index i = 0; i < count; i += kLanes) {
    const Vec x = load(logits + i, count - i);
    store(scores + i, score == Score::softmax ? exp(x - max_logit) : sigmoid(x), count - i);
  }
  if (score == Score::softmax) {
    const float total = std::accumulate(scores, scores + count, 0.0f);
    for (Index i = 0; i < count; ++i) scores[i] /= total;
  }
}

// Returns the index of the largest value, and replaces that value with kRemoved.
Index pop_argmax(float* values, Index count) {
  float* best = std::max_element(values, values + count);
  *best = kRemoved;
  return best - values;
}

// Removes the priorities of every expert outside the best `top_groups` expert groups.
void keep_top_groups(const Route& op, float* priorities, float* group_scores) {
  const Index group_size = op.experts / op.groups;
  for (Index group = 0; group < op.groups; ++group) {
    float best = kRemoved;
    float second = kRemoved;
    for (Index expert = group * group_size; expert < (group + 1) * group_size; ++expert) {
      second = std::max(second, std::min(best, priorities[expert]));
      best = std::max(best, priorities[expert]);
    }
    group_scores[group] = group_size > 1 ? best + second : best;
  }
  for (Index i = 0; i < op.top_groups; ++i) pop_argmax(group_scores, op.groups);
  for (Index group = 0; group < op.groups; ++group) {
    const bool is_top = group_scores[group] == kRemoved;
    if (!is_top) std::fill_n(priorities + group * group_size, group_size, kRemoved);
  }
}

}  // namespace

template <>
void run(const Route& op, const Launch& launch) {
  // Scores can saturate into ties, so the logits decide wherever they give the same order.
  const bool by_logit = !op.bias && op.top_groups == op.groups;
  launch.pool.parallel_for(launch.active_tokens(op.tokens), [&](Index token, Worker worker) {
    float* scores = worker.scratch;
    float* priorities = scores + op.experts;  // what the top-k is taken over
    float* group_scores = priorities + op.experts;
    const float* logits = op.logits + token * op.experts;
    compute_scores(op.score, logits, op.experts, scores);
    std::copy_n(by_logit ? logits : scores, op.experts, priorities);
    if (op.bias) {
      for (Index expert = 0; expert < op.experts; ++expert) priorities[expert] += op.bias[expert];
    }
    if (op.top_groups < op.groups) keep_top_groups(op, priorities, group_scores);

    float total = 1e-20f;
    const Range outputs{token * op.top_k, (token + 1) * op.top_k};
    for (Index i = outputs.begin; i < outputs.end; ++i) {
      const Index best = pop_argmax(priorities, op.experts);
      op.topk_ids[i] = op.fixed_ids ? std::clamp<Index>(op.fixed_ids[i], 0, op.experts - 1) : best;
      op.topk_weights[i] = scores[op.topk_ids[i]];
      total += op.topk_weights[i];
    }
    const float scale = op.renormalize ? op.scale / total : op.scale;
    for (Index i = outputs.begin; i < outputs.end; ++i) {
      op.topk_weights[i] *= op.expert_scales ? scale * op.expert_scales[op.topk_ids[i]] : scale;
    }
  });
}

}  // namespace lamina::LAMINA_ISA
