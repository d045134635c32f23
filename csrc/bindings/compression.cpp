#include "ops/compression.h"

#include "bind.h"

namespace lamina {

// clang-format off
static const Bindings compression([](nb::module_& m) {
  BIND_OP(Compress, F(x) F(x_stride) F(placement) F(rate) F(overlap) F(position_bias) F(norm_weight) F(eps)
                 F(frequencies) F(pairs) F(rope_scale) F(recent) F(slots) F(entries))
  BIND_OP(PickEntries, F(queries) F(weights) F(weight_stride) F(placement) F(entries) F(rate) F(top_k) F(scores) F(out))
  BIND_OP(StreamWeights, F(raw) F(tokens) F(streams) F(rounds) F(bias) F(gains) F(eps) F(read) F(write) F(blend))
  BIND_OP(MixStreams, F(weights) F(x) F(tokens) F(outputs) F(inputs) F(width) F(residual) F(out))
});
// clang-format on

}  // namespace lamina
