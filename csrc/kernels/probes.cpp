// Measures the roofline's two ceilings, memory bandwidth and arithmetic, with this ISA's instructions.
#include "amx.h"
#include "kernel.h"

namespace lamina::LAMINA_ISA {

template <>
void run(const ReadProbe& op, Worker& worker) {
  constexpr int kMaxStreams = 8;
  constexpr int kLineFloats = kCacheLine / 4;
  const Range lines = worker.share(op.floats / kLineFloats);
  with_constant<kMaxStreams>(op.streams, [&](auto streams) {
    const Index length = lines.size() / streams * kLineFloats;
    const Index ahead = op.prefetch_bytes;
    const float* data = op.data + lines.begin * kLineFloats;
    Vec totals[streams] = {};
    Vec total{};
    for (Index i = 0; i < length; i += kLineFloats) {
      for (int s = 0; s < streams; ++s) {
        if (ahead) prefetch(data + s * length + i, ahead);
        totals[s] += load(data + s * length + i);  // One load brings the whole line.
      }
    }
    for (Index i = length * streams; i < lines.size() * kLineFloats; i += kLineFloats) {
      total += load(data + i);
    }
    for (int s = 0; s < streams; ++s) total += totals[s];
    op.sums[worker.id] = total[0];
  });
}

// gemm_amx.cpp multiplies each input as two bfloat16 terms, so only half of the tiles' operations count.
static void probe_amx(Index rounds) {
  constexpr Index kStepFlops = 4 * kAmxRows * kAmxRows * 2 * kAmxRows;
  AmxTiles tiles;
  // Arbitrary normal bfloat16 values.
  alignas(kCacheLine) std::uint16_t numbers[kAmxRows * kAmxRowBytes / 2];
  for (int i = 0; i < kAmxRows * kAmxRowBytes / 2; ++i) numbers[i] = 0x3c00 + i * 0x8025 % 0x100;
  unrolled<4>([&](auto i) { tiles.read<4 + i>(numbers, kAmxRowBytes); });
  for (Index step = 0; step < rounds * 16 * kProbeFlops / kStepFlops; ++step) {
    unrolled<4>([&](auto i) { tiles.multiply<i, 4 + i / 2, 6 + i % 2>(); });
  }
}

template <>
void run(const FlopProbe& op, Worker& worker) {
  if (op.compute_type == ComputeType::amx) return probe_amx(worker.share(op.rounds).size());
  // Enough independent chains to hide a multiply-add's latency.
  constexpr int kChains = kRegisters == 32 ? 24 : 12;
  const Index steps = worker.share(op.rounds).size() * (kProbeFlops / (2 * kChains * kLanes));
  // Read from memory, so that the compiler cannot fold the loop away.
  const Vec factor = splat(0.5f + op.sums[worker.id] * 0.0f);
  const Vec addend = splat(1.0f);
  Vec chains[kChains];
  Vec total{};
  unrolled<kChains>([&](int i) { chains[i] = factor * float(i); });
  const auto repeat = [&](auto advance) LAMINA_ALWAYS_INLINE {
    for (Index step = 0; step < steps; ++step) {
      unrolled<kChains>([&](int i) { chains[i] = advance(chains[i]); });
    }
  };
  if (op.compute_type == ComputeType::int16) {
    repeat([&](Vec x) { return (Vec)madd_int16((VecU32)x, (VecU32)factor, (VecU32)addend); });
  } else {
    repeat([&](Vec x) { return x * factor + addend; });
  }
  unrolled<kChains>([&](int i) { total += chains[i]; });
  op.sums[worker.id] = reduce_sum(total) / (kChains * kLanes);
}

}  // namespace lamina::LAMINA_ISA
