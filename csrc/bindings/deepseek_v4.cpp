#include "ops/deepseek_v4.h"

#include "bind.h"

namespace lamina {

// clang-format off
static const Bindings deepseek_v4([](nb::module_& m) {
  BIND_OP(Compress, F(x) F(x_stride) F(batch) F(ratio) F(overlap) F(position_bias) F(norm_weight) F(eps)
                    F(frequencies) F(pairs) F(rope_scale) F(pending) F(pending_capacity) F(entries))
  BIND_OP(IndexerTopK, F(queries) F(weights) F(weight_stride) F(batch) F(entries) F(ratio) F(top_k) F(scores)
                       F(out))
  BIND_OP(HyperConnectionWeights, F(logits) F(tokens) F(streams) F(sinkhorn_iterations) F(bias) F(scales)
                                  F(eps) F(pre) F(post) F(comb))
  BIND_OP(MixStreams, F(weights) F(x) F(tokens) F(outputs) F(inputs) F(width) F(residual) F(out))
});
// clang-format on

}  // namespace lamina
