// The machine's two ceilings, as this level's instructions reach them.
#include "kernel.h"
#include "tiles.h"

namespace lamina::LAMINA_LEVEL {

template <>
void run(const ReadProbe& op, Worker& worker) {
  constexpr int kMostStreams = 8, kLineFloats = kLine / 4;
  const Range lines = worker.share(op.floats / kLineFloats);
  with_constant<kMostStreams>(op.streams, [&](auto streams) {
    const Index length = lines.size() / streams * kLineFloats, ahead = op.prefetch_bytes;
    const float* data = op.data + lines.begin * kLineFloats;
    Vec totals[streams] = {}, total{};
    for (Index i = 0; i < length; i += kLineFloats) {
      for (int s = 0; s < streams; ++s) {
        if (ahead) prefetch(data + s * length + i, ahead);
        totals[s] += load(data + s * length + i);  // One load brings the whole line.
      }
    }
    for (Index i = length * streams; i < lines.size() * kLineFloats; i += kLineFloats)
      total += load(data + i);
    for (int s = 0; s < streams; ++s) total += totals[s];
    op.sums[worker.id] = total[0];
  });
}

// The kernels multiply each input as two terms, so only half of the tiles' operations count.
static void probe_tiles(Index rounds) {
  constexpr Index kStepFlops = 4 * kTileSide * kTileSide * 2 * kTileSide;
  Tiles tiles;
  alignas(kLine) std::uint16_t numbers[kTileSide * kTileBytes / 2];
  for (int i = 0; i < kTileSide * kTileBytes / 2; ++i) numbers[i] = 0x3c00 + i * 0x8025 % 0x100;
  unrolled<4>([&](auto i) { tiles.read<4 + i>(numbers, kTileBytes); });
  for (Index step = 0; step < rounds * 16 * kProbeFlops / kStepFlops; ++step) {
    unrolled<4>([&](auto i) { tiles.multiply<i, 4 + i / 2, 6 + i % 2>(); });
  }
}

template <>
void run(const FlopProbe& op, Worker& worker) {
  if (op.dot == Dot::amx) return probe_tiles(worker.share(op.rounds).size());
  constexpr int kChains =
      kRegisters / 2 > 12 ? 24 : 12;  // Enough independent sums to hide a multiply-add's latency.
  const Index steps = worker.share(op.rounds).size() * (kProbeFlops / (2 * kChains * kLanes));
  const Vec factor = splat(0.5f + op.sums[worker.id] * 0.0f),
            addend = splat(1.0f);  // Unknown to the compiler.
  Vec chains[kChains], total{};
  unrolled<kChains>([&](int i) { chains[i] = factor * float(i); });
  const auto repeat = [&](auto advance) LAMINA_INLINED {
    for (Index step = 0; step < steps; ++step)
      unrolled<kChains>([&](int i) { chains[i] = advance(chains[i]); });
  };
  if (op.dot == Dot::int16) {
    repeat([&](Vec x) { return (Vec)add_pairs((Bits)x, (Bits)factor, (Bits)addend); });
  } else {
    repeat([&](Vec x) { return x * factor + addend; });
  }
  unrolled<kChains>([&](int i) { total += chains[i]; });
  op.sums[worker.id] = sum(total) / (kChains * kLanes);
}

}  // namespace lamina::LAMINA_LEVEL
