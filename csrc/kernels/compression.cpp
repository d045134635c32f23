#include "ops/compression.h"

#include "functions.h"
#include "storage.h"

namespace lamina::LAMINA_LEVEL {
namespace {

// The softmax-weighted mean of a group's values, channel by channel.
void pool(const Compress& op, Index token, float* out) {
  const auto& [rows, positions, _] = op.placement;
  const Index dim = op.entries.dim, parts = 1 + op.overlap, last = positions[token];
  const Index count = std::min(parts * op.rate, last + 1);
  for (Index i = 0; i < dim; i += kLanes) {
    Vec peak = splat(-1e30f), total{}, mean{};
    for (Index back = 0; back < count; ++back) {
      const bool in_step = back <= token && rows[token - back] == rows[token];
      const float* x =
          in_step ? op.x + (token - back) * op.x_stride
                  : op.recent + (rows[token] * op.slots + (last - back) % op.slots) * 2 * parts * dim;
      const Index channel = (op.overlap && back < op.rate ? dim : 0) + i;
      const Vec gate = load(x + parts * dim + channel, dim - i) +
                       load(op.position_bias + (last - back) % op.rate * parts * dim + channel, dim - i);
      const Vec new_peak = max(peak, gate), decay = exp(peak - new_peak), weight = exp(gate - new_peak);
      total = total * decay + weight, mean = mean * decay + weight * load(x + channel, dim - i),
      peak = new_peak;
    }
    store(out + i, mean / total, dim - i);
  }
}

void normalise_and_turn(const Compress& op, Index position, float* x) {
  const Index dim = op.entries.dim;
  float squares = 0;
  for (Index i = 0; i < dim; ++i) squares += x[i] * x[i];
  const float scale = 1.0f / __builtin_sqrtf(squares / dim + op.eps);
  for (Index i = 0; i < dim; ++i) x[i] *= scale * op.norm_weight[i];
  float* pair = x + dim - 2 * op.pairs;
  for (Index i = 0; i < op.pairs; ++i, pair += 2) {
    const float angle = float(position) * op.frequencies[i], a = pair[0], b = pair[1];
    const float cos = op.rope_scale * __builtin_cosf(angle), sin = op.rope_scale * __builtin_sinf(angle);
    pair[0] = a * cos - b * sin, pair[1] = b * cos + a * sin;
  }
}

float index_score(const PickEntries& op, Index token, const float* entry) {
  const Index dim = op.entries.dim, heads = op.queries.count;
  float score = 0;
  for (Index first = 0; first < heads; first += 4) {
    Vec products[4] = {};
    for (Index i = 0; i < dim; i += kLanes) {
      unrolled<4>([&](int h) {
        const float* query = op.queries.at(token, std::min(first + h, heads - 1));
        products[h] += load(query + i, dim - i) * load(entry + i, dim - i);
      });
    }
    const Quad dots = sums(products[0], products[1], products[2], products[3]);
    for (Index h = first; h < std::min(first + 4, heads); ++h) {
      score += op.weights[token * op.weight_stride + h] * std::max(dots[h - first], 0.0f);
    }
  }
  return score == score ? score : 0;  // NaN would break the ordering.
}

}  // namespace

template <>
void run(const Compress& op, Worker& worker) {
  const auto& [rows, positions, recorded] = op.placement;
  const Index tokens = worker.live(recorded), width = 2 * (1 + op.overlap) * op.entries.dim;
  const Range mine = worker.share(tokens);
  for (Index token = mine.begin; token < mine.end; ++token) {
    const Index group = positions[token] / op.rate;
    if ((positions[token] + 1) % op.rate || group >= op.entries.slots) continue;
    pool(op, token, worker.scratch);
    normalise_and_turn(op, group * op.rate, worker.scratch);
    write_entry(op.entries, op.entries.entry(rows[token], 0, group), worker.scratch);
  }
  worker.barrier();
  for (Index token = mine.begin; token < mine.end; ++token) {
    if (token + op.slots < tokens && rows[token + op.slots] == rows[token])
      continue;  // overwritten in this step
    std::copy_n(op.x + token * op.x_stride, width,
                op.recent + (rows[token] * op.slots + positions[token] % op.slots) * width);
  }
}

template <>
void run(const PickEntries& op, Worker& worker) {
  float* scores = op.scores + worker.id * op.entries.slots;
  const auto better = [scores](int a, int b) {
    return scores[a] > scores[b] || (scores[a] == scores[b] && a < b);
  };
  for (Index token = worker.id; token < worker.live(op.placement.tokens); token += worker.count) {
    const Index count = std::min((op.placement.positions[token] + 1) / op.rate, op.entries.slots);
    std::int32_t *picks = op.out + token * op.top_k, *end = picks + op.top_k;
    for (Index i = 0; i < op.top_k; ++i) picks[i] = i < count ? i : -1;
    if (count <= op.top_k) continue;
    for (Index i = 0; i < count; ++i) {
      read_entries(op.entries, op.entries.entry(op.placement.rows[token], 0, i), 1, worker.scratch);
      scores[i] = index_score(op, token, worker.scratch);
    }
    std::make_heap(picks, end, better);  // with the worst pick on top
    for (Index i = op.top_k; i < count; ++i) {
      if (!better(i, picks[0])) continue;
      std::pop_heap(picks, end, better);
      end[-1] = i;
      std::push_heap(picks, end, better);
    }
    std::sort(picks, end);
  }
}

}  // namespace lamina::LAMINA_LEVEL
