// DeepSeek-V4's hyper-connections: several residual streams, mixed with weights that depend on the token.
#include "ops/deepseek_v4.h"
#include "vector_math.h"

namespace lamina::LAMINA_ISA {
namespace {

// Makes each line of a square matrix sum to one. The strides say whether a line is a row or a column.
void normalize_lines(float* matrix, Index size, Index line_stride, Index element_stride, float eps) {
  for (float* x = matrix; x < matrix + size * line_stride; x += line_stride) {
    float total = eps;
    for (Index i = 0; i < size; ++i) total += x[i * element_stride];
    for (Index i = 0; i < size; ++i) x[i * element_stride] /= total;
  }
}

void normalize_rows(float* matrix, Index size, float eps) { normalize_lines(matrix, size, size, 1, eps); }
void normalize_columns(float* matrix, Index size, float eps) { normalize_lines(matrix, size, 1, size, eps); }

}  // namespace

template <>
void run(const HyperConnectionWeights& op, const Launch& launch) {
  enum Part { kPre, kPost, kComb };
  const Index n = op.streams;
  const Index width = op.comb ? (2 + n) * n : n;
  launch.pool.parallel_items(launch.active_tokens(op.tokens), [&](Index token, Worker) {
    const auto logit = [&](Part part, Index i) {
      return op.logits[token * width + part * n + i] * op.scales[part] + op.bias[part * n + i];
    };
    for (Index i = 0; i < n; ++i) op.pre[token * n + i] = sigmoid(splat(logit(kPre, i)))[0] + op.eps;
    if (!op.comb) return;
    float* comb = op.comb + token * n * n;
    for (Index from = 0; from < n; ++from) {
      op.post[token * n + from] = 2 * sigmoid(splat(logit(kPost, from)))[0];
      float max_logit = logit(kComb, from * n);
      for (Index to = 1; to < n; ++to) max_logit = std::max(max_logit, logit(kComb, from * n + to));
      for (Index to = 0; to < n; ++to) {
        comb[to * n + from] = __builtin_expf(logit(kComb, from * n + to) - max_logit);
      }
    }
    // A softmax down each column, and then Sinkhorn's iteration towards a doubly stochastic matrix.
    normalize_columns(comb, n, 0);
    for (Index i = 0; i < n * n; ++i) comb[i] += op.eps;
    normalize_rows(comb, n, op.eps);
    for (Index iteration = 1; iteration < op.sinkhorn_iterations; ++iteration) {
      normalize_columns(comb, n, op.eps);
      normalize_rows(comb, n, op.eps);
    }
  });
}

template <>
void run(const MixStreams& op, const Launch& launch) {
  launch.pool.parallel_items(launch.active_tokens(op.tokens) * op.outputs, [&](Index item, Worker) {
    const float* x = op.x + item / op.outputs * op.inputs * op.width;
    const float* weights = op.weights + item * op.inputs;
    for (Index i = 0; i < op.width; i += kLanes) {
      const Index remaining = op.width - i;
      Vec total = op.residual ? load(op.residual + item * op.width + i, remaining) : Vec{};
      for (Index s = 0; s < op.inputs; ++s) total += weights[s] * load(x + s * op.width + i, remaining);
      store(op.out + item * op.width + i, total, remaining);
    }
  });
}

}  // namespace lamina::LAMINA_ISA
