// The experts of a mixture. Tokens are sorted by expert, so that each selected expert's weights are read from
// memory once, and the others not at all. An assignment is one of a token's top_k experts.
#include <numeric>

#include "kernel.h"
#include "ops/moe.h"

namespace lamina::LAMINA_ISA {

template <>
void run(const Linear& op, const Launch& launch);

namespace {

// A counting sort. offsets[e + 1] starts as the first row of expert e, and is advanced to its end.
void sort_by_expert(const Experts& op, Index assignments) {
  const Index experts = op.gate_up.groups;
  const auto local_id = [&](Index i) { return op.topk_ids[i] - op.first_expert; };
  const auto is_local = [&](Index i) { return local_id(i) >= 0 && local_id(i) < experts; };
  std::fill_n(op.offsets, experts + 2, 0);
  for (Index i = 0; i < assignments; ++i) {
    if (is_local(i)) ++op.offsets[local_id(i) + 2];
  }
  std::partial_sum(op.offsets, op.offsets + experts + 2, op.offsets);
  for (Index i = 0; i < assignments; ++i) {
    op.sorted_rows[i] = is_local(i) ? op.offsets[local_id(i) + 1]++ : -1;
  }
}

}  // namespace

template <>
void run(const Experts& op, const Launch& launch) {
  const Index tokens = launch.active_tokens(op.tokens);
  const Index hidden = op.down.width;
  sort_by_expert(op, tokens * op.top_k);

  // Copy each token to its experts' rows.
  launch.pool.parallel_items(tokens * op.top_k, [&](Index i, Worker) {
    if (op.sorted_rows[i] < 0) return;
    const float* from = op.x + i / op.top_k * hidden;
    const float weight = op.weights_on_input ? op.topk_weights[i] : 1;
    std::transform(from, from + hidden, op.sorted + op.sorted_rows[i] * hidden,
                   [=](float x) { return x * weight; });
  });
  run(op.gate_up, launch);
  run(op.down, launch);

  // Sum each token's rows. The work is shared by vector, so that even one token uses every thread.
  const Index vectors = ceil_div(hidden, kLanes);
  launch.pool.parallel_items(tokens * vectors, [&](Index item, Worker) {
    const Index token = item / vectors;
    const Index column = item % vectors * kLanes;
    const Index remaining = hidden - column;
    Vec total = op.residual ? load(op.residual + token * hidden + column, remaining) : Vec{};
    for (Index i = token * op.top_k; i < (token + 1) * op.top_k; ++i) {
      if (op.sorted_rows[i] < 0) continue;
      const float weight = op.weights_on_input ? 1 : op.topk_weights[i];
      total += weight * load(op.down.out + op.sorted_rows[i] * hidden + column, remaining);
    }
    store(op.out + token * hidden + column, total, remaining);
  });
}

}  // namespace lamina::LAMINA_ISA
