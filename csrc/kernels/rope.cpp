#include "kv_storage.h"

namespace lamina::LAMINA_ISA {
namespace {

// Step is 2 for interleaved pairs, and 1 for split halves.
template <int Step>
void rotate_pairs(const float* __restrict x, const float* __restrict cos_sin, Index pairs,
                  float* __restrict out) {
  const Index partner = Step == 2 ? 1 : pairs;
  for (Index i = 0; i < pairs; ++i) {
    const float a = x[i * Step];
    const float b = x[i * Step + partner];
    const float cos = cos_sin[i];
    const float sin = cos_sin[pairs + i];
    out[i * Step] = a * cos - b * sin;
    out[i * Step + partner] = b * cos + a * sin;
  }
}

void rotate(const Rotation& rotation, Index token, const float* x, Index dim, float* out) {
  std::copy_n(x, dim, out);
  if (!rotation.cos_sin) return;
  const auto apply = rotation.interleaved ? rotate_pairs<2> : rotate_pairs<1>;
  apply(x + rotation.offset, rotation.cos_sin + token * 2 * rotation.pairs, rotation.pairs,
        out + rotation.offset);
}

}  // namespace

template <>
void run(const RopeAngles& op, const Launch& launch) {
  launch.pool.parallel_items(launch.active_tokens(op.tokens), [&](Index token, Worker) {
    float* out = op.out + token * 2 * op.pairs;
    for (Index i = 0; i < op.pairs; ++i) {
      const float angle = float(op.positions[token]) * op.frequencies[token * op.frequency_stride + i];
      out[i] = op.scale * __builtin_cosf(angle);
      out[op.pairs + i] = op.scale * __builtin_sinf(angle) * (op.inverse ? -1 : 1);
    }
  });
}

template <>
void run(const RopeStore& op, const Launch& launch) {
  const std::int32_t* slots = op.batch.slots;
  const Index tokens = launch.active_tokens(op.batch.tokens);
  const Index capacity = op.key_cache.capacity;
  launch.pool.parallel_items(tokens, [&](Index token, Worker worker) {
    const HeadsView& q = op.queries;
    for (Index head = 0; head < q.count; ++head) {
      rotate(op.rotation, token, q.at(token, head), q.dim, op.out + (token * q.count + head) * q.dim);
    }
    if (!op.keys.data) return;
    // A later token of this batch may wrap around to the same entry. Skip this one, or two threads would
    // race.
    if (token + capacity < tokens && slots[token + capacity] == slots[token]) return;
    const Index slot = op.is_staging ? 0 : slots[token];
    const Index offset = op.is_staging ? token : op.batch.positions[token] % capacity;
    for (Index head = 0; head < op.keys.count; ++head) {
      const Index entry = op.key_cache.entry(slot, head, offset);
      rotate(op.rotation, token, op.keys.at(token, head), op.keys.dim, worker.scratch);
      write_entry(op.key_cache, entry, worker.scratch);
      if (op.values.data) write_entry(op.value_cache, entry, op.values.at(token, head));
    }
  });
}

}  // namespace lamina::LAMINA_ISA
