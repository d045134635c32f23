// The short convolution along a sequence's tokens.

#include "ops/recurrent.h"
#include "vector_math.h"

namespace lamina::LAMINA_ISA {

template <>
void run(const CausalConv& op, const Launch& launch) {
  constexpr Index kSegment = 1024;  // channels, so that the threads share even one token
  const Index tokens = launch.active_tokens(op.batch.tokens);
  const Index segments = ceil_div(op.channels, kSegment);
  const std::int32_t* slots = op.batch.slots;
  const auto in_history = [&](Index token, Index position) {
    return op.history + (slots[token] * op.capacity + position % op.capacity) * op.channels;
  };

  launch.pool.parallel_items(tokens * segments, [&](Index item, Worker) {
    const Index token = item / segments;
    const Index position = op.batch.positions[token];
    const Index first = item % segments * kSegment;
    const Index count = std::min(kSegment, op.channels - first);
    float* out = op.out + token * op.channels + first;
    for (Index i = 0; i < count; ++i) out[i] = op.bias ? op.bias[first + i] : 0.0f;
    for (Index back = std::min(op.taps - 1, position); back >= 0; --back) {
      const bool in_batch = back <= token && slots[token - back] == slots[token];
      const float* x =
          first + (in_batch ? op.x + (token - back) * op.x_stride : in_history(token, position - back));
      const float* weight = op.weight + (op.taps - 1 - back) * op.channels + first;
      for (Index i = 0; i < count; i += kLanes) {
        const Index remaining = count - i;
        const Vec sum =
            multiply_add(load(weight + i, remaining), load(x + i, remaining), load(out + i, remaining));
        store(out + i, back ? sum : activate(op.activation, sum), remaining);
      }
    }
  });

  // Only now, because new inputs take the places of some that were still needed.
  launch.pool.parallel_items(tokens, [&](Index token, Worker) {
    const Index successor = token + op.capacity;
    if (successor < tokens && slots[successor] == slots[token]) return;
    std::copy_n(op.x + token * op.x_stride, op.channels, in_history(token, op.batch.positions[token]));
  });
}

}  // namespace lamina::LAMINA_ISA
