// Chooses the kernel for a matmul, or for each group of a grouped one, and shares the work among the threads.
#include "matmul.h"
#include "vector_math.h"

namespace lamina::LAMINA_ISA {
namespace {

constexpr Index kCachedWeightBytes = 1 << 19;

// One of a Linear's groups: its rows and panels, and the epilogue that turns their sums into output.
struct MatmulGroup final : Epilogue {
  const Linear& op;
  Index first_panel, first_row;  // counted across all the groups
  Index rows;
  const float* x;
  Index out_offset, out_stride;

  MatmulGroup(const Linear& op, Index index, Index tokens, Index panels)
      : op(op), first_panel(index * panels) {
    if (op.offsets) {
      first_row = op.offsets[index];
      rows = op.offsets[index + 1] - first_row;
      x = op.x + first_row * op.x_stride;
      out_offset = first_row * op.width;
      out_stride = op.width;
    } else {
      first_row = index * tokens;
      rows = tokens;
      x = op.x + index * op.x_group_stride;
      out_offset = index * op.width;
      out_stride = op.groups * op.width;
    }
  }

  ComputeType compute_type() const {
    const Index effective_rows = op.batch_invariant ? 1 : rows;
    // With few rows, only gemv_int16 beats float32. It takes int8 and nvfp4, if a row fits in its scratch.
    if (effective_rows <= kMaxFloat32Rows && !supports_gemv_int16(op.weight)) return ComputeType::float32;
    return matmul_compute_type(op.weight.format, op.compute_type, effective_rows);
  }
  bool uses_gemv_int16() const {
    return (op.batch_invariant || rows <= kMaxInt16GemvRows) && compute_type() == ComputeType::int16;
  }
  bool uses_gemv() const {
    // The GEMV scales a group's sum, and the GEMM its weights. Only without scales do the two round alike.
    const Format format = op.weight.format;
    const bool has_scales = format == Format::int8 || format == Format::fp8 || format == Format::nvfp4;
    return rows <= kMaxGemvRows || uses_gemv_int16() || (op.batch_invariant && has_scales);
  }

  PackedWeight weight() const {
    PackedWeight result = op.weight;
    if (result.format == Format::fp8 && op.compute_type != ComputeType::float32) {
      result.format = Format::rough_fp8;
    }
    return result;
  }

  void run_gemv(Range panels, float* scratch) const {
    // With many rows, a few panels at a time, so that every pass over them but the first finds them in cache.
    const Index step =
        rows > kMaxInt16GemvRows ? ceil_div(kCachedWeightBytes, op.weight.panel_bytes) : panels.size();
    for (Index first = panels.begin; first < panels.end; first += step) {
      const Range part{first, std::min(first + step, panels.end)};
      if (uses_gemv_int16()) {
        gemv_int16(x, rows, op.x_stride, op.weight, part, scratch, *this);
      } else {
        gemv(x, rows, op.x_stride, weight(), part, *this);
      }
    }
  }

  PackedInput packed_input() const {
    const Index inputs = op.weight.in_features;
    return {op.workspace + first_row * round_up(inputs, kBlockK), rows, inputs, compute_type()};
  }

  void operator()(Index panel, Range done_rows, const float* sums) const override {
    const Index columns = op.gated ? kPanelOutputs / 2 : kPanelOutputs;
    const Index first_column = (panel - first_panel) * columns;
    const Index width = std::min(columns, op.width - first_column);
    const bool plain = !op.bias && !op.limit && width == columns;
    // The two usual cases pass constants, so that each compiles to a loop without branches or partial
    // vectors.
    if (plain && op.gated && op.activation == Activation::silu) {
      write_output(done_rows, first_column, kPanelOutputs / 2, sums, nullptr, Activation::silu, true, 0);
    } else if (plain && !op.gated && op.activation == Activation::identity) {
      write_output(done_rows, first_column, kPanelOutputs, sums, nullptr, Activation::identity, false, 0);
    } else {
      const float* bias = op.bias ? op.bias + first_column : nullptr;
      write_output(done_rows, first_column, width, sums, bias, op.activation, op.gated, op.limit);
    }
  }

  LAMINA_INLINE void write_output(Range done_rows, Index first_column, Index width, const float* sums,
                                  const float* bias, Activation activation, bool gated, float limit) const {
    // Local copies, or the compiler would reload these after every store.
    const float* residual = op.residual;
    float* out = op.out;
    const Index stride = out_stride;
    Index offset = out_offset + done_rows.begin * stride + first_column;
    for (Index row = done_rows.begin; row < done_rows.end; ++row, offset += stride, sums += kPanelOutputs) {
      for (Index column = 0; column < width; column += kLanes) {
        Vec y = load(sums + column);
        if (bias) y += load(bias + column, width - column);
        y = activate(activation, limit ? min(splat(limit), y) : y);
        if (gated) {
          Vec up = load(sums + column + kPanelOutputs / 2);
          if (bias) up += load(bias + op.width + column, width - column);
          y *= limit ? clamp(up, limit) : up;
        }
        if (residual) y += load(residual + offset + column, width - column);
        store(out + offset + column, y, width - column);
      }
    }
  }
};

}  // namespace

template <>
void run(const Linear& op, Worker& worker) {
  enum Kind { kGemv, kGemm };
  const Index tokens = worker.active_tokens(op.tokens);
  const Index panels = ceil_div(op.weight.out_features, kPanelOutputs) / op.groups;  // in each group
  const auto for_each_group = [&](Kind kind, auto visit) {
    for (Index index = 0; index < op.groups; ++index) {
      const MatmulGroup group(op, index, tokens, panels);
      if (group.rows > 0 && group.uses_gemv() == (kind == kGemv)) visit(group);
    }
  };
  Index gemv_panels = 0;
  Index gemm_rows = 0;
  for_each_group(kGemv, [&](const MatmulGroup&) { gemv_panels += panels; });
  for_each_group(kGemm, [&](const MatmulGroup& group) { gemm_rows += group.rows; });

  // The GEMVs: each thread streams one contiguous share of their panels. `mine` is relative to the current
  // group.
  Range mine = worker.share(gemv_panels);
  for_each_group(kGemv, [&](const MatmulGroup& group) {
    const Index begin = std::max<Index>(mine.begin, 0);
    const Index end = std::min(mine.end, panels);
    if (begin < end) group.run_gemv({group.first_panel + begin, group.first_panel + end}, worker.scratch);
    mine = {mine.begin - panels, mine.end - panels};
  });
  if (gemm_rows == 0) return;

  // The GEMMs: first the threads pack x together, since each will read all of it.
  mine = worker.share(gemm_rows);
  for_each_group(kGemm, [&](const MatmulGroup& group) {
    for (Index row = std::max<Index>(mine.begin, 0); row < std::min(mine.end, group.rows); ++row) {
      group.packed_input().pack_row(row, group.x + row * op.x_stride);
    }
    mine = {mine.begin - group.rows, mine.end - group.rows};
  });
  worker.barrier();

  // A task is up to kMaxGemmRows rows times one panel. A thread starts on the task with its own id, and draws
  // each next ticket before it multiplies, so that it knows which panel to prefetch.
  Index task = worker.id;
  Index first_task = 0;  // of the current group
  for_each_group(kGemm, [&](const MatmulGroup& group) {
    const Index row_parts = ceil_div(group.rows, kMaxGemmRows);
    const auto multiply = group.compute_type() == ComputeType::amx ? gemm_amx : gemm;
    while (task < first_task + row_parts * panels) {
      const Index next_task = worker.threads + worker.ticket();
      const Range rows = split_range(group.rows, (task - first_task) / panels, row_parts);
      multiply(group.packed_input(), rows, group.weight(), group.first_panel + task % panels,
               group.first_panel + next_task % panels, worker.scratch, group);
      task = next_task;
    }
    first_task += row_parts * panels;
  });
}

}  // namespace lamina::LAMINA_ISA
