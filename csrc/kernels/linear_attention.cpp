// The gated delta rule and Mamba-2. A state's columns do not depend on each other, so a strip of them stays
// in the L1 cache while a block of tokens passes over it. That takes fewer operations than the chunked form
// that GPUs use, and gives a token the same bits however its sequence is cut into steps.

#include <vector>

#include "ops/recurrent.h"
#include "vector_math.h"

namespace lamina::LAMINA_ISA {
namespace {

constexpr int kStripVectors = 4;
constexpr Index kStrip = kStripVectors * kLanes;
constexpr Index kBlockTokens = 64;
constexpr float kNormEps = 1e-6f;
static_assert(kMaxStateDim * round_up(kMaxStateDim, kStrip) <= kScratchFloats);

// One token's inputs for one head. With `recalled` for key . state before this token,
//   update = value_gain * value - recall_gain * recalled
struct Step {
  const float *query, *key, *value;
  float decay, value_gain, recall_gain;
  float query_scale, query_dot_key, skip;
  float* out;
};

// Some columns of a state.
struct Strip {
  float* data;
  Index row_stride;
};

float dot(const float* a, const float* b, Index count) {
  Vec sum{};
  for (Index i = 0; i < count; i += kLanes)
    sum = multiply_add(load(a + i, count - i), load(b + i, count - i), sum);
  return reduce_sum(sum);
}

Step prepare_step(const LinearAttention& op, Index token, Index head) {
  const Index key_head = head / (op.values.count / op.keys.count);
  const Index dim = op.keys.dim;
  const float raw = *op.time_steps.at(token, head) + op.time_step_bias[head];
  const float softplus = raw > 20 ? raw : __builtin_log1pf(__builtin_expf(raw));
  const float time_step = std::min(std::max(softplus, op.min_time_step), op.max_time_step);

  Step step{};
  step.query = op.queries.at(token, key_head);
  step.key = op.keys.at(token, key_head);
  step.value = op.values.at(token, head);
  step.decay = exp(splat(-op.decay_rates[head] * time_step))[0];
  step.value_gain = time_step;
  step.query_scale = 1;
  step.query_dot_key = dot(step.query, step.key, dim);
  step.skip = op.skip ? op.skip[head] : 0.0f;
  step.out = op.out + (token * op.values.count + head) * op.values.dim;
  if (op.betas.data) {  // The query and the key are normalized, by scaling what they give.
    const float key_scale = 1 / __builtin_sqrtf(dot(step.key, step.key, dim) + kNormEps);
    step.query_scale = 1 / __builtin_sqrtf((dot(step.query, step.query, dim) + kNormEps) * dim);
    step.value_gain = key_scale * sigmoid(splat(*op.betas.at(token, head)))[0];
    step.recall_gain = step.value_gain * key_scale * step.decay;
  }
  return step;
}

// Takes `Vectors` vectors of columns, from `column` on, through one token. The last has `last_lanes` lanes.
template <int Vectors>
LAMINA_INLINE void advance(const Step& step, Index rows, Index column, Index last_lanes, Strip from,
                           Strip to) {
  const auto lanes = [last_lanes](int v) -> Index { return v == Vectors - 1 ? last_lanes : kLanes; };
  const float* query = step.query;
  const float* key = step.key;
  const float decay = step.decay;

  Vec recalled[Vectors] = {};
  Vec answered[Vectors] = {};
  for (Index row = 0; row < rows; ++row) {
    const float* state = from.data + row * from.row_stride;
    prefetch_range<4 * kStrip>(state, 4 * kStrip);  // the next strip's part of the row
    unrolled<Vectors>([&](int v) {
      const Vec s = load(state + v * kLanes, lanes(v));
      recalled[v] = multiply_add(splat(key[row]), s, recalled[v]);
      answered[v] = multiply_add(splat(query[row]), s, answered[v]);
    });
  }

  Vec update[Vectors];
  unrolled<Vectors>([&](int v) {
    const Vec value = load(step.value + column + v * kLanes, lanes(v));
    update[v] = step.value_gain * value - step.recall_gain * recalled[v];
    const Vec y = step.query_scale * (decay * answered[v] + step.query_dot_key * update[v]);
    store(step.out + column + v * kLanes, y + step.skip * value, lanes(v));
  });

  for (Index row = 0; row < rows; ++row) {
    const Vec k = splat(key[row]);
    unrolled<Vectors>([&](int v) {
      const Vec s = load(from.data + row * from.row_stride + v * kLanes, lanes(v));
      store(to.data + row * to.row_stride + v * kLanes, multiply_add(k, update[v], decay * s), lanes(v));
    });
  }
}

// The state lives in `scratch`, strip by strip, until the last few tokens, whose states the ring keeps.
void scan(const LinearAttention& op, Range tokens, Index head, float* scratch) {
  const Index rows = op.keys.dim;
  const Index columns = op.values.dim;
  const Index slot = op.batch.slots[tokens.begin];
  const Index first_position = op.batch.positions[tokens.begin];
  const auto state_after = [&](Index token, Index column) -> Strip {
    const Index position = first_position + token - tokens.begin;
    const bool in_ring = token < tokens.begin ? position >= 0 : token >= tokens.end - op.capacity;
    if (!in_ring) return {scratch + column * rows, kStrip};
    const Index state = (slot * op.capacity + position % op.capacity) * op.values.count + head;
    return {op.states + state * rows * columns + column, columns};
  };
  if (first_position == 0) std::fill_n(scratch, rows * round_up(columns, kStrip), 0.0f);

  Step steps[kBlockTokens];
  for (Index first = tokens.begin; first < tokens.end; first += kBlockTokens) {
    const Index end = std::min(first + kBlockTokens, tokens.end);
    for (Index token = first; token < end; ++token) steps[token - first] = prepare_step(op, token, head);
    for (Index column = 0; column < columns; column += kStrip) {
      const Index width = std::min(kStrip, columns - column);
      for (Index token = first; token < end; ++token) {
        const Step& step = steps[token - first];
        const Strip from = state_after(token - 1, column);
        const Strip to = state_after(token, column);
        if (width == kStrip) {
          advance<kStripVectors>(step, rows, column, kLanes, from, to);
          continue;
        }
        for (Index i = 0; i < width; i += kLanes) {
          advance<1>(step, rows, column + i, width - i, {from.data + i, from.row_stride},
                     {to.data + i, to.row_stride});
        }
      }
    }
  }
}

}  // namespace

template <>
void run(const LinearAttention& op, const Launch& launch) {
  std::vector<Range> sequences;
  for (Index token = 0; token < launch.active_tokens(op.batch.tokens); ++token) {
    if (token == 0 || op.batch.slots[token] != op.batch.slots[token - 1]) sequences.push_back({token, token});
    ++sequences.back().end;
  }
  const Index heads = op.values.count;
  launch.pool.parallel_for(sequences.size() * heads, [&](Index task, Worker worker) {
    scan(op, sequences[task / heads], task % heads, worker.scratch);
  });
}

}  // namespace lamina::LAMINA_ISA
