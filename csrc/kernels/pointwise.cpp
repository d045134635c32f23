#include "vector_math.h"

namespace lamina::LAMINA_ISA {

template <>
void run(const Pointwise& op, const Launch& launch) {
  // Long rows are cut into segments, so that the threads share even one token's logits.
  constexpr Index kSegment = 1024;
  const Index dim = op.x.dim;
  const Index segments = ceil_div(dim, kSegment);
  launch.pool.parallel_items(launch.active_tokens(op.tokens) * op.x.count * segments, [&](Index item,
                                                                                          Worker) {
    const Index row = item / segments;
    const Index token = row / op.x.count;
    const Index first = item % segments * kSegment;
    const float* x = op.x.at(token, row % op.x.count);
    const auto apply = [&](auto function) {
      for (Index i = first; i < std::min(first + kSegment, dim); i += kLanes) {
        store(op.out + row * op.out_stride + i, function(load(x + i, dim - i)), dim - i);
      }
    };
    if (op.function == Function::copy) {
      apply([](Vec v) { return v; });
    } else if (op.function == Function::scale) {
      apply([&](Vec v) { return op.amount * v; });
    } else if (op.function == Function::soft_cap) {
      apply([&](Vec v) { return op.amount * tanh(v / op.amount); });
    } else if (op.function == Function::fake_quantize_fp8) {
      // to_fp8 would turn NaN into a finite code.
      apply([&](Vec v) { return v == v ? from_fp8(to_fp8(v / op.amount)) * kFp8Rescale * op.amount : v; });
    } else {
      const float periods = __builtin_floorf(float(op.positions[token] + 1) / op.period);
      const float factor = 1 + op.amount * __builtin_log1pf(periods);
      apply([factor](Vec v) { return v * factor; });
    }
  });
}

template <>
void run(const Gate& op, const Launch& launch) {
  const Index dim = op.x.dim;
  launch.pool.parallel_items(launch.active_tokens(op.tokens) * op.x.count, [&](Index row, Worker) {
    const float* x = op.x.at(row / op.x.count, row % op.x.count);
    const float* gate = op.gate.at(row / op.x.count, row % op.x.count);
    for (Index i = 0; i < dim; i += kLanes) {
      const Index remaining = dim - i;
      const Vec factor = op.gate.dim == 1 ? splat(*gate) : load(gate + i, remaining);
      Vec y = load(x + i, remaining) * activate(op.activation, factor);
      if (op.residual) y += load(op.residual + row * dim + i, remaining);
      store(op.out + row * dim + i, y, remaining);
    }
  });
}

}  // namespace lamina::LAMINA_ISA
