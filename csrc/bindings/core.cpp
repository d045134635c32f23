#include "ops/core.h"

#include <nanobind/stl/string.h>

#include "bind.h"

namespace lamina {

// clang-format off
static const Bindings core([](nb::module_& m) {
  m.attr("MAX_HEAD_DIM") = kMaxHeadDim;
  m.attr("PROBE_FLOPS") = kProbeFlops;

  nb::enum_<Format>(m, "Format")
      .value("float32", Format::float32)
      .value("bfloat16", Format::bfloat16)
      .value("bfloat12", Format::bfloat12)
      .value("float16", Format::float16)
      .value("int8", Format::int8)
      .value("fp8", Format::fp8)
      .value("int4", Format::int4)
      .value("int5", Format::int5)
      .value("int6", Format::int6)
      .value("grouped_int8", Format::grouped_int8)
      .value("fp4", Format::fp4)
      .value("iq4", Format::iq4);
  nb::enum_<ScaleFormat>(m, "ScaleFormat")
      .value("float32", ScaleFormat::float32)
      .value("float16", ScaleFormat::float16)
      .value("bfloat16", ScaleFormat::bfloat16)
      .value("e4m3", ScaleFormat::e4m3)
      .value("e8m0", ScaleFormat::e8m0)
      .value("int8", ScaleFormat::int8);
  nb::enum_<Activation>(m, "Activation")
      .value("identity", Activation::identity)
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("relu", Activation::relu)
      .value("relu2", Activation::relu2)
      .value("quick_gelu", Activation::quick_gelu)
      .value("sigmoid", Activation::sigmoid);
  nb::enum_<ComputeType>(m, "ComputeType")
      .value("float32", ComputeType::float32)
      .value("int16", ComputeType::int16)
      .value("int8", ComputeType::int8)
      .value("amx", ComputeType::amx);
  nb::enum_<Function>(m, "Function")
      .value("copy", Function::copy)
      .value("scale", Function::scale)
      .value("soft_cap", Function::soft_cap)
      .value("fake_quantize_fp8", Function::fake_quantize_fp8)
      .value("scale_by_position", Function::scale_by_position);

  m.def("matmul_compute_type", [](const std::string& isa, Format format, ComputeType preferred, Index rows) {
    return matmul_compute_type(parse_isa(isa), format, preferred, rows);
  });

  BIND(Scaling, F(format) F(group_size) F(zero_bits) F(fixed_zero) F(has_mins) F(has_global_scale)
                F(header_bytes) F(block_bytes))
  BIND(PackedWeight, F(panels) F(format) F(out_features) F(in_features) F(panel_bytes) F(exceptions)
                     F(scaling) F(input_order) F(input_factors))
  BIND(HeadsView, F(data) F(count) F(dim) F(token_stride) F(head_stride))
  BIND(Rotation, F(cos_sin) F(pairs) F(offset) F(interleaved))
  BIND(KVTensor, F(data) F(scales) F(static_scale) F(format) F(heads) F(capacity) F(dim) F(stride)
                 F(page_table) F(pages) F(page_size) F(pages_per_slot) F(page_stride) F(head_stride))
  BIND(Batch, F(slots) F(positions) F(tokens))

  BIND_OP(Linear, F(x) F(tokens) F(x_stride) F(groups) F(x_group_stride) F(offsets) F(weight) F(compute_type)
                  F(batch_invariant) F(bias) F(activation) F(gated) F(limit) F(up_offset) F(residual) F(out)
                  F(width) F(workspace))
  BIND_OP(Gate, F(x) F(gate) F(tokens) F(activation) F(residual) F(out))
  BIND_OP(Pointwise, F(x) F(tokens) F(function) F(amount) F(period) F(positions) F(out) F(out_stride))
  BIND_OP(Quantize, F(x) F(rows) F(columns) F(format) F(given_scales) F(codes) F(scales) F(zeros)
                    F(candidates) F(num_candidates))
  BIND_OP(PackLines, F(words) F(panels) F(lines) F(row_bytes) F(mask) F(distance) F(first_line) F(panel_bytes)
                     F(block_bytes) F(block_lines))
  BIND_OP(CompressPanels, F(bfloat16) F(panels) F(inputs) F(bfloat12) F(exceptions) F(counts))
  BIND_OP(Embedding, F(ids) F(tokens) F(weight) F(scale) F(residual) F(out))
  BIND_OP(Select, F(x) F(indices) F(tokens) F(width) F(out))
  BIND_OP(Norm, F(x) F(tokens) F(x_stride) F(heads) F(width) F(subtract_mean) F(eps) F(weight) F(bias)
                F(weight_stride) F(residual) F(out))
  BIND_OP(RopeAngles, F(positions) F(frequencies) F(tokens) F(frequency_stride) F(pairs) F(scale) F(inverse)
                      F(out))
  BIND_OP(RopeStore, F(queries) F(keys) F(values) F(rotation) F(batch) F(key_cache) F(value_cache)
                     F(is_staging) F(out))
  BIND_OP(Attention, F(queries) F(batch) F(keys) F(values) F(staged_keys) F(staged_values) F(window) F(chunk)
                     F(scale) F(softcap) F(alibi_slopes) F(sinks) F(compressed) F(compress_ratio) F(top_k)
                     F(indices) F(only_compressed) F(key_bias) F(frequencies) F(wanted) F(num_wanted)
                     F(compute_type) F(fast_exp) F(batch_invariant) F(out) F(workspace) F(workspace_floats))
  BIND_OP(ReadProbe, F(data) F(floats) F(streams) F(prefetch_bytes) F(sums))
  BIND_OP(FlopProbe, F(rounds) F(compute_type) F(sums))
  BIND_OP(BarrierProbe, )
});
// clang-format on

}  // namespace lamina
