// Hyper-connections.
#include "functions.h"
#include "ops/compression.h"

namespace lamina::LAMINA_LEVEL {
namespace {

// Makes each line of a square matrix sum to one. Lines are `line` apart, and their numbers `step`.
void normalise(float* matrix, Index size, Index line, Index step, float eps) {
  for (float* x = matrix; x < matrix + size * line; x += line) {
    float total = eps;
    for (Index i = 0; i < size; ++i) total += x[i * step];
    for (Index i = 0; i < size; ++i) x[i * step] /= total;
  }
}

}  // namespace

template <>
void run(const StreamWeights& op, Worker& worker) {
  const Index n = op.streams, width = op.blend ? (2 + n) * n : n;
  const Range tokens = worker.share(worker.live(op.tokens));
  for (Index token = tokens.begin; token < tokens.end; ++token) {
    const auto logit = [&](int part, Index i) {
      return op.raw[token * width + part * n + i] * op.gains[part] + op.bias[part * n + i];
    };
    for (Index i = 0; i < n; ++i) op.read[token * n + i] = sigmoid(splat(logit(0, i)))[0] + op.eps;
    if (!op.blend) continue;
    float* blend = op.blend + token * n * n;
    for (Index from = 0; from < n; ++from) {
      op.write[token * n + from] = 2 * sigmoid(splat(logit(1, from)))[0];
      float peak = logit(2, from * n);
      for (Index to = 1; to < n; ++to) peak = std::max(peak, logit(2, from * n + to));
      for (Index to = 0; to < n; ++to) blend[to * n + from] = __builtin_expf(logit(2, from * n + to) - peak);
    }
    normalise(blend, n, 1, n, 0);
    for (Index i = 0; i < n * n; ++i) blend[i] += op.eps;
    normalise(blend, n, n, 1, op.eps);
    for (Index round = 1; round < op.rounds; ++round) {  // Sinkhorn's iteration
      normalise(blend, n, 1, n, op.eps);
      normalise(blend, n, n, 1, op.eps);
    }
  }
}

template <>
void run(const MixStreams& op, Worker& worker) {
  const Range items = worker.share(worker.live(op.tokens) * op.outputs);
  for (Index item = items.begin; item < items.end; ++item) {
    const float *x = op.x + item / op.outputs * op.inputs * op.width,
                *weights = op.weights + item * op.inputs;
    for (Index i = 0; i < op.width; i += kLanes) {
      const Index left = op.width - i;
      Vec total = op.residual ? load(op.residual + item * op.width + i, left) : Vec{};
      for (Index s = 0; s < op.inputs; ++s) total += weights[s] * load(x + s * op.width + i, left);
      store(op.out + item * op.width + i, total, left);
    }
  }
}

}  // namespace lamina::LAMINA_LEVEL
