#include "ops/experts.h"

#include <numeric>

#include "functions.h"

namespace lamina::LAMINA_LEVEL {

template <>
void run(const Linear& op, Worker& worker);

namespace {

constexpr float kTaken = -__builtin_inff();
static_assert(3 * kMaxExperts <= kScratchFloats);

void compute_scores(Score score, const float* logits, Index count, float* scores) {
  const float peak = *std::max_element(logits, logits + count);
  for (Index i = 0; i < count; i += kLanes) {
    const Vec x = load(logits + i, count - i);
    store(scores + i, score == Score::softmax ? exp(x - peak) : sigmoid(x), count - i);
  }
  const float total = std::accumulate(scores, scores + count, 0.0f);
  for (Index i = 0; i < count; ++i) {
    if (score == Score::softmax) scores[i] /= total;
    if (score != Score::sqrtsoftplus) continue;
    scores[i] = __builtin_sqrtf(logits[i] > 20 ? logits[i] : __builtin_log1pf(__builtin_expf(logits[i])));
  }
}

Index take_best(float* values, Index count) {
  float* best = std::max_element(values, values + count);
  *best = kTaken;
  return best - values;
}

void drop_weak_groups(const Route& op, float* ranks, float* strengths) {
  const Index size = op.experts / op.groups;
  for (Index group = 0; group < op.groups; ++group) {
    float best = kTaken, second = kTaken;
    for (const float* rank = ranks + group * size; rank < ranks + (group + 1) * size; ++rank) {
      second = std::max(second, std::min(best, *rank)), best = std::max(best, *rank);
    }
    strengths[group] = size > 1 ? best + second : best;
  }
  for (Index kept = 0; kept < op.top_groups; ++kept) take_best(strengths, op.groups);
  for (Index group = 0; group < op.groups; ++group) {
    if (strengths[group] != kTaken) std::fill_n(ranks + group * size, size, kTaken);
  }
}

// A counting sort. offsets[e + 1] starts as the first row of expert e, and is advanced to its end.
void sort_choices(const Experts& op, Index choices) {
  const Index experts = op.up.groups;
  const auto local = [&](Index i) { return std::uint64_t(op.choices[i] - op.first); };
  std::fill_n(op.offsets, experts + 2, 0);
  for (Index i = 0; i < choices; ++i) {
    if (local(i) < std::uint64_t(experts)) ++op.offsets[local(i) + 2];
  }
  std::partial_sum(op.offsets, op.offsets + experts + 2, op.offsets);
  for (Index i = 0; i < choices; ++i) {
    op.places[i] = local(i) < std::uint64_t(experts) ? op.offsets[local(i) + 1]++ : -1;
  }
}

}  // namespace

template <>
void run(const Route& op, Worker& worker) {
  float *scores = worker.scratch, *ranks = scores + op.experts;
  const Range tokens = worker.share(worker.live(op.tokens));
  for (Index token = tokens.begin; token < tokens.end; ++token) {
    const float* logits = op.logits + token * op.experts;
    compute_scores(op.score, logits, op.experts, scores);
    const bool by_logit = !op.bias && op.top_groups == op.groups;  // Scores can saturate into ties.
    for (Index e = 0; e < op.experts; ++e)
      ranks[e] = by_logit ? logits[e] : scores[e] + (op.bias ? op.bias[e] : 0);
    if (op.top_groups < op.groups) drop_weak_groups(op, ranks, ranks + op.experts);
    float total = 1e-20f;
    const Range slots{token * op.top_k, (token + 1) * op.top_k};
    for (Index slot = slots.begin; slot < slots.end; ++slot) {
      const Index own = take_best(ranks, op.experts);
      op.choices[slot] = op.forced ? std::clamp<Index>(op.forced[slot], 0, op.experts - 1) : own;
      total += op.weights[slot] = scores[op.choices[slot]];
    }
    for (Index slot = slots.begin; slot < slots.end; ++slot)
      op.weights[slot] *= op.scale / (op.normalise ? total : 1);
  }
}

template <>
void run(const Experts& op, Worker& worker) {
  const Index tokens = worker.live(op.tokens), hidden = op.down.width;
  if (worker.id == 0) sort_choices(op, tokens * op.top_k);
  worker.barrier();
  const Range choices = worker.share(tokens * op.top_k);
  for (Index i = choices.begin; i < choices.end; ++i) {
    if (op.places[i] < 0) continue;
    const float *from = op.x + i / op.top_k * hidden, weight = op.weigh_input ? op.weights[i] : 1;
    std::transform(from, from + hidden, op.sorted + op.places[i] * hidden,
                   [=](float x) { return x * weight; });
  }
  for (const Linear* product : {&op.up, &op.down}) {
    worker.barrier();
    run(*product, worker);
  }
  worker.barrier();
  const Index vectors = ceil_div(hidden, kLanes);
  const Range items = worker.share(tokens * vectors);
  for (Index item = items.begin; item < items.end; ++item) {
    const Index token = item / vectors, column = item % vectors * kLanes, left = hidden - column;
    Vec total = op.residual ? load(op.residual + token * hidden + column, left) : Vec{};
    for (Index i = token * op.top_k; i < (token + 1) * op.top_k; ++i) {
      if (op.places[i] < 0) continue;
      total +=
          (op.weigh_input ? 1 : op.weights[i]) * load(op.down.out + op.places[i] * hidden + column, left);
    }
    store(op.out + token * hidden + column, total, left);
  }
}

}  // namespace lamina::LAMINA_LEVEL
