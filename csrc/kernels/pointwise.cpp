#include "functions.h"

namespace lamina::LAMINA_LEVEL {

template <>
void run(const Pointwise& op, Worker& worker) {
  constexpr Index kPiece = 1024;  // so that the threads share even one token's logits
  const Index dim = op.x.dim, pieces = ceil_div(dim, kPiece);
  const Range items = worker.share(worker.live(op.tokens) * op.x.count * pieces);
  for (Index item = items.begin; item < items.end; ++item) {
    const Index row = item / pieces, token = row / op.x.count, first = item % pieces * kPiece;
    const float* x = op.x.at(token, row % op.x.count);
    const auto apply = [&](auto function) {
      for (Index i = first; i < std::min(first + kPiece, dim); i += kLanes) {
        store(op.out + row * op.out_stride + i, function(load(x + i, dim - i)), dim - i);
      }
    };
    if (op.function == Function::copy) {
      apply([](Vec v) { return v; });
    } else if (op.function == Function::soft_cap) {
      apply([&](Vec v) { return op.amount * tanh(v / op.amount); });
    } else if (op.function == Function::round_to_fp8) {
      apply([&](Vec v) { return v == v ? from_fp8(to_fp8(v / op.amount)) * kFp8Gain * op.amount : v; });
    } else {
      const float steps = __builtin_floorf(float(op.positions[token] + 1) / op.period);
      apply([factor = 1 + op.amount * __builtin_log1pf(steps)](Vec v) { return v * factor; });
    }
  }
}

}  // namespace lamina::LAMINA_LEVEL
