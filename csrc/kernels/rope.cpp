#include "storage.h"

namespace lamina::LAMINA_LEVEL {
namespace {

template <int Step>
void turn_pairs(const float* __restrict x, const float* __restrict angles, Index pairs,
                float* __restrict out) {
  const Index partner = Step == 2 ? 1 : pairs;
  for (Index i = 0; i < pairs; ++i) {
    const float a = x[i * Step], b = x[i * Step + partner], cos = angles[i], sin = angles[pairs + i];
    out[i * Step] = a * cos - b * sin;
    out[i * Step + partner] = b * cos + a * sin;
  }
}

void rotate(const Rotation& rotation, Index token, const float* x, Index dim, float* out) {
  std::copy_n(x, dim, out);
  if (!rotation.angles) return;
  const auto turn = rotation.interleaved ? turn_pairs<2> : turn_pairs<1>;
  turn(x + rotation.offset, rotation.angles + token * 2 * rotation.pairs, rotation.pairs,
       out + rotation.offset);
}

}  // namespace

template <>
void run(const Angles& op, Worker& worker) {
  const Range tokens = worker.share(worker.live(op.tokens));
  for (Index token = tokens.begin; token < tokens.end; ++token) {
    float* out = op.out + token * 2 * op.pairs;
    for (Index i = 0; i < op.pairs; ++i) {
      const float angle = float(op.positions[token]) * op.frequencies[token * op.frequency_stride + i];
      out[i] = op.scale * __builtin_cosf(angle);
      out[op.pairs + i] = op.scale * __builtin_sinf(angle) * (op.backwards ? -1 : 1);
    }
  }
}

template <>
void run(const RopeStore& op, Worker& worker) {
  const auto& [rows, positions, recorded] = op.placement;
  const Index tokens = worker.live(recorded), slots = op.key_store.slots;
  const Range mine = worker.share(tokens);
  for (Index token = mine.begin; token < mine.end; ++token) {
    const Heads& q = op.queries;
    for (Index head = 0; head < q.count; ++head) {
      rotate(op.rotation, token, q.at(token, head), q.dim, op.out + (token * q.count + head) * q.dim);
    }
    if (!op.keys.data) continue;
    const bool overwritten =
        token + slots < tokens && rows[token + slots] == rows[token];  // within this step
    if (overwritten) continue;
    const Index row = op.staged ? 0 : rows[token], slot = op.staged ? token : positions[token] % slots;
    for (Index head = 0; head < op.keys.count; ++head) {
      const Index entry = op.key_store.entry(row, head, slot);
      rotate(op.rotation, token, op.keys.at(token, head), op.keys.dim, worker.scratch);
      write_entry(op.key_store, entry, worker.scratch);
      if (op.values.data) write_entry(op.value_store, entry, op.values.at(token, head));
    }
  }
}

}  // namespace lamina::LAMINA_LEVEL
