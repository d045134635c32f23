// DeepSeek-V4's KV compression.
#include "kv_storage.h"
#include "ops/deepseek_v4.h"
#include "vector_math.h"

namespace lamina::LAMINA_ISA {
namespace {

// For each channel, the mean of the values in the span that `token` ends, weighted by an online softmax of
// their gates.
void gated_mean(const Compress& op, Index token, float* out) {
  const std::int32_t* slots = op.batch.slots;
  const Index dim = op.entries.dim;
  const Index parts = op.overlap ? 2 : 1;
  const Index last_position = op.batch.positions[token];
  const Index count = std::min(parts * op.ratio, last_position + 1);
  for (Index i = 0; i < dim; i += kLanes) {
    Vec max_gate = splat(-1e30f);
    Vec weight_sum{};
    Vec value_sum{};
    for (Index back = 0; back < count; ++back) {
      const Index position = last_position - back;
      const bool in_batch = back <= token && slots[token - back] == slots[token];
      const float* x =
          in_batch ? op.x + (token - back) * op.x_stride
                   : op.pending + (slots[token] * op.pending_capacity + position % op.pending_capacity) * 2 *
                                      parts * dim;
      const Index channel = (op.overlap && back < op.ratio ? dim : 0) + i;
      const Vec gate = load(x + parts * dim + channel, dim - i) +
                       load(op.position_bias + position % op.ratio * parts * dim + channel, dim - i);
      const Vec new_max = max(max_gate, gate);
      const Vec rescale = exp(max_gate - new_max);
      const Vec weight = exp(gate - new_max);
      weight_sum = weight_sum * rescale + weight;
      value_sum = value_sum * rescale + weight * load(x + channel, dim - i);
      max_gate = new_max;
    }
    store(out + i, value_sum / weight_sum, dim - i);
  }
}

// RMSNorm, and then interleaved RoPE on the last channels.
void normalize_and_rotate(const Compress& op, Index position, float* x) {
  const Index dim = op.entries.dim;
  float squares = 0;
  for (Index i = 0; i < dim; ++i) squares += x[i] * x[i];
  const float scale = 1.0f / __builtin_sqrtf(squares / dim + op.eps);
  for (Index i = 0; i < dim; ++i) x[i] *= scale * op.norm_weight[i];
  float* pair = x + dim - 2 * op.pairs;
  for (Index i = 0; i < op.pairs; ++i, pair += 2) {
    const float angle = float(position) * op.frequencies[i];
    const float a = pair[0];
    const float b = pair[1];
    const float cos = op.rope_scale * __builtin_cosf(angle);
    const float sin = op.rope_scale * __builtin_sinf(angle);
    pair[0] = a * cos - b * sin;
    pair[1] = b * cos + a * sin;
  }
}

}  // namespace

template <>
void run(const Compress& op, const Launch& launch) {
  const std::int32_t* slots = op.batch.slots;
  const std::int32_t* positions = op.batch.positions;
  const Index tokens = launch.active_tokens(op.batch.tokens);
  launch.pool.parallel_for(tokens, [&](Index token, Worker worker) {
    const Index span = positions[token] / op.ratio;
    const bool ends_span = (positions[token] + 1) % op.ratio == 0;
    if (!ends_span || span >= op.entries.capacity) return;
    gated_mean(op, token, worker.scratch);
    normalize_and_rotate(op, span * op.ratio, worker.scratch);
    write_entry(op.entries, op.entries.entry(slots[token], 0, span), worker.scratch);
  });

  // Only now that the pending tokens have been read may they be overwritten.
  const Index width = 2 * (op.overlap ? 2 : 1) * op.entries.dim;
  const Index capacity = op.pending_capacity;
  launch.pool.parallel_for(tokens, [&](Index token, Worker) {
    // A later token of this batch may wrap around to the same offset. Skip this one, or two threads would
    // race.
    if (token + capacity < tokens && slots[token + capacity] == slots[token]) return;
    float* pending = op.pending + (slots[token] * capacity + positions[token] % capacity) * width;
    std::copy_n(op.x + token * op.x_stride, width, pending);
  });
}

}  // namespace lamina::LAMINA_ISA
