// Chooses the kernel for a matmul, or for each group of a grouped one, and shares the work among the threads.
#include <vector>

#include "matmul.h"
#include "vector_math.h"

namespace lamina::LAMINA_ISA {
namespace {

// One of a Linear's groups: its rows and panels, and the epilogue that turns their sums into output.
struct MatmulGroup final : Epilogue {
  const Linear& op;
  const std::int32_t* input_order = nullptr;
  const float* own_bias = nullptr;
  Index first_panel, first_row;  // counted across all the groups
  Index rows;
  const float* x;
  Index out_offset, out_stride;
  ComputeType compute_type;

  MatmulGroup(const Linear& op, Index index, Index tokens, Index panels)
      : op(op), first_panel(index * panels) {
    if (op.weight.input_order) input_order = op.weight.input_order + index * op.weight.in_features;
    if (op.bias) own_bias = op.bias + index * op.width * (op.gated ? 2 : 1);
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
    compute_type =
        matmul_compute_type(kIsa, op.weight.format, op.compute_type, op.batch_invariant ? 1 : rows);
  }

  bool uses_gemv() const {
    const Format format = op.weight.format;
    if (compute_type == ComputeType::int8) return rows <= kMaxInt8GemvRows;
    if (is_grouped(format)) return false;  // The GEMM expands them to float32 first.
    // The other GEMVs scale a group's sum, and the GEMM its weights. Only without scales do they round alike.
    if (op.batch_invariant && has_scales(format)) return true;
    if (compute_type == ComputeType::int16) return format == Format::int8 && rows <= kMaxInt16GemvRows;
    return rows <= kMaxGemvRows;
  }
  bool packs_input() const { return compute_type != ComputeType::float32 || !uses_gemv(); }

  PackedWeight weight() const {
    PackedWeight result = op.weight;
    if (result.format == Format::fp8 && op.compute_type != ComputeType::float32) {
      result.format = Format::rough_fp8;
    }
    return result;
  }

  PackedInput packed_input() const {
    return {op.workspace + first_row * round_up(op.weight.in_features, kBlockK), rows, compute_type};
  }

  void run_gemv(const GemvTask& task) const {
    if (compute_type == ComputeType::int8) return gemv_int8(packed_input(), op.weight, task, *this);
    if (compute_type == ComputeType::int16) return gemv_int16(packed_input(), op.weight, task, *this);
    if (op.weight.format == Format::bfloat12)
      return gemv_bfloat12(x, rows, op.x_stride, op.weight, task, *this);
    gemv(x, rows, op.x_stride, weight(), task, *this);
  }

  void run_gemm(Range some_rows, Index panel, float* scratch) const {
    Gemm* multiply = gemm;
    if (compute_type == ComputeType::int8) multiply = gemm_int8;
    if (compute_type == ComputeType::amx) multiply = gemm_amx;
    multiply(packed_input(), some_rows, weight(), first_panel + panel, scratch, *this);
  }

  void operator()(Index panel, Range done_rows, const float* sums) const override {
    const Index columns = op.gated ? kPanelOutputs / 2 : kPanelOutputs;
    const Index first_column = (panel - first_panel) * columns;
    const Index width = std::min(columns, op.width - first_column);
    const bool plain = !op.bias && !op.limit && !op.up_offset && width == columns;
    // The two usual cases pass constants, so that each compiles to a loop without branches or partial
    // vectors.
    if (plain && op.gated && op.activation == Activation::silu) {
      write_output(done_rows, first_column, kPanelOutputs / 2, sums, nullptr, Activation::silu, true, 0, 0);
    } else if (plain && !op.gated && op.activation == Activation::identity) {
      write_output(done_rows, first_column, kPanelOutputs, sums, nullptr, Activation::identity, false, 0, 0);
    } else {
      const float* bias = own_bias ? own_bias + first_column : nullptr;
      write_output(done_rows, first_column, width, sums, bias, op.activation, op.gated, op.limit,
                   op.up_offset);
    }
  }

  LAMINA_INLINE void write_output(Range done_rows, Index first_column, Index width, const float* sums,
                                  const float* bias, Activation activation, bool gated, float limit,
                                  float up_offset) const {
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
          if (limit) up = clamp(up, limit);
          y *= up_offset ? up + up_offset : up;
        }
        if (residual) y += load(residual + offset + column, width - column);
        store(out + offset + column, y, width - column);
      }
    }
  }
};

// Some rows of a group.
struct RowPart {
  const MatmulGroup* group;
  Range rows;
};

void pack_inputs(const std::vector<MatmulGroup>& groups, ThreadPool& pool) {
  constexpr Index kTaskInputs = 1 << 14;  // Fewer take less time than handing them to another thread.
  std::vector<RowPart> parts;
  for (const MatmulGroup& group : groups) {
    if (!group.packs_input()) continue;
    const Index count = std::min(group.rows, ceil_div(group.rows * group.op.weight.in_features, kTaskInputs));
    for (Index part = 0; part < count; ++part)
      parts.push_back({&group, split_range(group.rows, part, count)});
  }
  pool.parallel_for(parts.size(), [&](Index task, Worker) {
    const auto [group, rows] = parts[task];
    for (Index row = rows.begin; row < rows.end; ++row) {
      const InputRow x{group->x + row * group->op.x_stride, group->input_order, group->op.weight.in_features};
      group->packed_input().pack_row(row, x, group->op.weight);
    }
  });
}

// Each thread starts on a contiguous share of the panels, and walks through it in short tasks.
void run_gemvs(const std::vector<const MatmulGroup*>& groups, Index panels, ThreadPool& pool) {
  if (groups.empty()) return;
  const Index shares = std::min(panels, ceil_div(pool.threads(), groups.size()));  // in each group
  const Index stretches = ceil_div(ceil_div(panels, shares), kMaxStreams);
  pool.parallel_for(groups.size() * shares * stretches, [&](Index task, Worker) {
    const MatmulGroup& group = *groups[task / (shares * stretches)];
    const Range share = split_range(panels, task / stretches % shares, shares);
    group.run_gemv(
        {{group.first_panel + share.begin, group.first_panel + share.end}, task % stretches, stretches});
  });
}

}  // namespace

template <>
void run(const Linear& op, const Launch& launch) {
  const Index tokens = launch.active_tokens(op.tokens);
  const Index panels = ceil_div(op.weight.out_features, kPanelOutputs) / op.groups;  // in each group
  std::vector<MatmulGroup> groups;
  for (Index index = 0; index < op.groups; ++index) {
    const MatmulGroup group(op, index, tokens, panels);
    if (group.rows > 0) groups.push_back(group);
  }
  std::vector<const MatmulGroup*> gemvs;
  std::vector<RowPart> gemms;
  for (const MatmulGroup& group : groups) {
    if (group.uses_gemv()) {
      gemvs.push_back(&group);
      continue;
    }
    const Index count = ceil_div(group.rows, kMaxGemmRows);
    for (Index part = 0; part < count; ++part)
      gemms.push_back({&group, split_range(group.rows, part, count)});
  }

  pack_inputs(groups, launch.pool);
  run_gemvs(gemvs, panels, launch.pool);
  launch.pool.parallel_for(gemms.size() * panels, [&](Index task, Worker worker) {
    const auto [group, rows] = gemms[task / panels];
    group->run_gemm(rows, task % panels, worker.scratch);
  });
}

}  // namespace lamina::LAMINA_ISA
