#include "kernel.h"

namespace lamina::LAMINA_ISA {

template <>
void run(const Norm& op, const Launch& launch) {
  const Index width = op.width;
  launch.pool.parallel_items(launch.active_tokens(op.tokens) * op.heads, [&](Index item, Worker) {
    const float* x = op.x + item / op.heads * op.x_stride + item % op.heads * width;
    float mean = 0;
    if (op.subtract_mean) {
      Vec total{};
      for (Index i = 0; i < width; i += kLanes) total += load(x + i, width - i);
      mean = reduce_sum(total) / width;
    }
    Vec squares{};
    for (Index i = 0; i < width; i += kLanes) {
      // Lanes past the end load as zero, and must stay zero when the mean is subtracted.
      const Vec deviation = lane_indices() < int(width - i) ? load(x + i, width - i) - mean : Vec{};
      squares += deviation * deviation;
    }
    const float scale = 1.0f / __builtin_sqrtf(reduce_sum(squares) / width + op.eps);
    for (Index i = 0; i < width; i += kLanes) {
      const Index remaining = width - i;
      Vec y = (load(x + i, remaining) - mean) * scale;
      if (op.weight) y *= load(op.weight + item % op.heads * op.weight_stride + i, remaining);
      if (op.bias) y += load(op.bias + i, remaining);
      if (op.residual) y += load(op.residual + item * width + i, remaining);
      store(op.out + item * width + i, y, remaining);
    }
  });
}

}  // namespace lamina::LAMINA_ISA
