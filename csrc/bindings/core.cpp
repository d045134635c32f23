#include "ops/core.h"

#include "bind.h"

namespace lamina {

// clang-format off
static const Bindings core([](nb::module_& m) {
  m.attr("NARROW_ROWS") = kNarrowRows;
  m.attr("FEWEST_TILED_ROWS") = kFewestTiledRows;
  m.attr("MAX_HEAD_DIM") = kMaxHeadDim;
  m.attr("PROBE_FLOPS") = kProbeFlops;

  nb::enum_<Format>(m, "Format")
      .value("float32", Format::float32).value("bfloat16", Format::bfloat16).value("float16", Format::float16)
      .value("int8", Format::int8).value("fp8", Format::fp8).value("nvfp4", Format::nvfp4);
  nb::enum_<Activation>(m, "Activation")
      .value("identity", Activation::identity).value("silu", Activation::silu).value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh).value("relu", Activation::relu).value("relu2", Activation::relu2);
  nb::enum_<Dot>(m, "Dot").value("float32", Dot::float32).value("int16", Dot::int16).value("amx", Dot::amx);
  nb::enum_<Function>(m, "Function")
      .value("copy", Function::copy).value("soft_cap", Function::soft_cap)
      .value("round_to_fp8", Function::round_to_fp8).value("grow_by_position", Function::grow_by_position);

  BIND(Matrix, F(panels) F(format) F(outputs) F(inputs) F(panel_bytes))
  BIND(Heads, F(data) F(count) F(dim) F(token_stride) F(head_stride))
  BIND(Rotation, F(angles) F(pairs) F(offset) F(interleaved))
  BIND(Store, F(data) F(scales) F(fixed_scale) F(format) F(heads) F(slots) F(dim) F(stride))
  BIND(Placement, F(rows) F(positions) F(tokens))

  BIND_OP(Linear, F(x) F(tokens) F(x_stride) F(groups) F(x_group_stride) F(offsets) F(weight) F(dot) F(as_narrow) F(bias)
               F(activation) F(gated) F(limit) F(residual) F(out) F(width) F(workspace))
  BIND_OP(Pointwise, F(x) F(tokens) F(function) F(amount) F(period) F(positions) F(out) F(out_stride))
  BIND_OP(Quantise, F(x) F(scales) F(out) F(first_shift) F(last_shift))
  BIND_OP(Embedding, F(ids) F(tokens) F(weight) F(scale) F(residual) F(out))
  BIND_OP(Select, F(x) F(indices) F(tokens) F(width) F(out))
  BIND_OP(Norm, F(x) F(tokens) F(x_stride) F(groups) F(width) F(centred) F(eps) F(weight) F(bias) F(residual) F(out))
  BIND_OP(Angles, F(positions) F(frequencies) F(tokens) F(frequency_stride) F(pairs) F(scale) F(backwards) F(out))
  BIND_OP(RopeStore, F(queries) F(keys) F(values) F(rotation) F(placement) F(key_store) F(value_store) F(staged) F(out))
  BIND_OP(Attention, F(queries) F(placement) F(keys) F(values) F(staged_keys) F(staged_values) F(window) F(chunk)
                  F(scale) F(softcap) F(slopes) F(sinks) F(pooled) F(rate) F(top_k) F(picks) F(key_bias)
                  F(frequencies) F(fast_exp) F(out) F(workspace) F(workspace_floats))
  BIND_OP(ReadProbe, F(data) F(floats) F(streams) F(prefetch_bytes) F(sums))
  BIND_OP(FlopProbe, F(rounds) F(dot) F(sums))
});
// clang-format on

}  // namespace lamina
