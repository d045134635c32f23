// Measures the roofline's two ceilings, memory bandwidth and arithmetic, with this ISA's instructions.
#include <chrono>

#include "amx.h"
#include "dot_int8.h"
#include "kernel.h"

namespace lamina::LAMINA_ISA {

constexpr int kLineFloats = kCacheLine / 4;

static float read_lines(const ReadProbe& op, Range lines) {
  constexpr int kMaxStreams = 8;
  Vec total{};
  with_constant<kMaxStreams>(op.streams, [&](auto streams) {
    const Index length = lines.size() / streams * kLineFloats;
    const Index ahead = op.prefetch_bytes;
    const float* data = op.data + lines.begin * kLineFloats;
    Vec totals[streams] = {};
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
  });
  return total[0];
}

template <>
void run(const ReadProbe& op, const Launch& launch) {
  const Index threads = launch.pool.threads();
  launch.pool.parallel_for(threads, [&](Index task, Worker) {
    op.sums[task] = read_lines(op, split_range(op.floats / kLineFloats, task, threads));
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

// Returns a number that depends on all the work, so that the compiler keeps it.
static float probe_vectors(ComputeType compute_type, Index rounds, float seed) {
  // Enough independent chains to hide a multiply-add's latency.
  constexpr int kChains = kRegisters == 32 ? 24 : 12;
  Index steps = rounds * (kProbeFlops / (2 * kChains * kLanes));
  const Vec factor = splat(0.5f + seed * 0.0f);
  const Vec addend = splat(1.0f);
  Vec chains[kChains];
  Vec total{};
  unrolled<kChains>([&](int i) { chains[i] = factor * float(i); });
  const auto repeat = [&](auto advance) LAMINA_ALWAYS_INLINE {
    for (Index step = 0; step < steps; ++step) {
      unrolled<kChains>([&](int i) { chains[i] = advance(chains[i]); });
    }
  };
  if (compute_type == ComputeType::int8) {
    std::int8_t inputs[32];
    std::fill_n(inputs, 32, std::int8_t(factor[0] * 8));
    with_dot([&](auto dot) LAMINA_ALWAYS_INLINE {
      using Dot = decltype(dot);
      if constexpr (Dot::kRows == 2) {
        steps /= 2;
        repeat([&](Vec x) { return (Vec)Dot::smmla((VecU32)x, (VecU32)factor, (VecU32)addend); });
      } else {
        repeat([&](Vec x) { return (Vec)Dot::template add<1>((VecU32)x, (VecU32)factor, inputs); });
      }
    });
  } else if (compute_type == ComputeType::int16) {
    repeat([&](Vec x) { return (Vec)madd_int16((VecU32)x, (VecU32)factor, (VecU32)addend); });
  } else {
    repeat([&](Vec x) { return x * factor + addend; });
  }
  unrolled<kChains>([&](int i) { total += chains[i]; });
  return reduce_sum(total) / (kChains * kLanes);
}

template <>
void run(const FlopProbe& op, const Launch& launch) {
  const Index threads = launch.pool.threads();
  launch.pool.parallel_for(threads, [&](Index task, Worker) {
    const Index rounds = split_range(op.rounds, task, threads).size();
    if (op.compute_type == ComputeType::amx) return probe_amx(rounds);
    op.sums[task] = probe_vectors(op.compute_type, rounds, op.sums[task]);
  });
}

// Each task waits a little for the others to start, or the calling thread would do them all.
template <>
void run(const BarrierProbe&, const Launch& launch) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(50);
  std::atomic<int> absent = launch.pool.threads();
  launch.pool.parallel_for(launch.pool.threads(), [&](Index, Worker) {
    --absent;
    while (absent > 0 && std::chrono::steady_clock::now() < deadline) continue;
  });
}

}  // namespace lamina::LAMINA_ISA
