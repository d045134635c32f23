#include "kernel.h"

namespace lamina::LAMINA_LEVEL {

template <>
void run(const Norm& op, Worker& worker) {
  const Index width = op.width;
  const Range items = worker.share(worker.live(op.tokens) * op.groups);
  for (Index item = items.begin; item < items.end; ++item) {
    const float* x = op.x + item / op.groups * op.x_stride + item % op.groups * width;
    float mean = 0;
    if (op.centred) {
      Vec total{};
      for (Index i = 0; i < width; i += kLanes) total += load(x + i, width - i);
      mean = sum(total) / width;
    }
    Vec squares{};
    for (Index i = 0; i < width; i += kLanes) {
      const Vec deviation = lane_indices() < int(width - i) ? load(x + i, width - i) - mean : Vec{};
      squares += deviation * deviation;
    }
    const float scale = 1.0f / __builtin_sqrtf(sum(squares) / width + op.eps);
    for (Index i = 0; i < width; i += kLanes) {
      const Index left = width - i;
      Vec y = (load(x + i, left) - mean) * scale;
      if (op.weight) y *= load(op.weight + i, left);
      if (op.bias) y += load(op.bias + i, left);
      if (op.residual) y += load(op.residual + item * width + i, left);
      store(op.out + item * width + i, y, left);
    }
  }
}

}  // namespace lamina::LAMINA_LEVEL
