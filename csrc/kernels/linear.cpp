// Shares a product, or a group of them, out among the threads.
#include "functions.h"
#include "matmul.h"

namespace lamina::LAMINA_LEVEL {
namespace {

// One of a Linear's groups: its rows, and what is done with their sums.
struct Group final : Epilogue {
  const Linear& op;
  Index first_panel, first_row, rows;  // The row counts across all the groups.
  const float* x;
  Index out_offset, out_stride;

  Group(const Linear& op, Index index, Index tokens, Index panels) : op(op), first_panel(index * panels) {
    if (op.offsets) {
      first_row = op.offsets[index], rows = op.offsets[index + 1] - first_row;
      x = op.x + first_row * op.x_stride, out_offset = first_row * op.width, out_stride = op.width;
    } else {
      first_row = index * tokens, rows = tokens;
      x = op.x + index * op.x_group_stride, out_offset = index * op.width, out_stride = op.groups * op.width;
    }
  }

  bool is_narrow() const {
    return op.as_narrow || rows <= (multiplies_codes(op.weight) ? kCodeRows : kNarrowRows);
  }
  bool takes_codes() const { return op.dot != Dot::float32 && is_narrow() && multiplies_codes(op.weight); }
  bool is_streamed() const { return rows <= kFewRows || takes_codes(); }

  Matrix weight() const {
    Matrix own = op.weight;
    if (own.format == Format::fp8 && op.dot != Dot::float32) own.format = Format::rough_fp8;
    return own;
  }

  void stream(Range panels, float* scratch) const {
    if (takes_codes()) return multiply_codes(x, rows, op.x_stride, op.weight, panels, scratch, *this);
    multiply_few(x, rows, op.x_stride, weight(), panels, *this);
  }

  ChunkedRows chunked() const {
    const Index inputs = op.weight.inputs;
    Dot dot = is_narrow() ? Dot::float32 : op.dot;
    if (dot == Dot::amx && !multiplies_tiles(op.weight, rows)) dot = Dot::int16;
    return {op.workspace + first_row * round_up(inputs, kChunk), rows, inputs, dot};
  }

  void operator()(Index panel, Range done, const float* sums) const override {
    const Index columns = op.gated ? kPanel / 2 : kPanel, first = (panel - first_panel) * columns;
    const Index width = std::min(columns, op.width - first);
    const bool plain = !op.bias && !op.limit && width == columns;
    // The two usual cases get loops of their own, without the tests and the partial vectors.
    if (plain && op.gated && op.activation == Activation::silu) {
      finish(done, first, kPanel / 2, sums, nullptr, Activation::silu, true, 0);
    } else if (plain && !op.gated && op.activation == Activation::identity) {
      finish(done, first, kPanel, sums, nullptr, Activation::identity, false, 0);
    } else {
      finish(done, first, width, sums, op.bias ? op.bias + panel * kPanel : nullptr, op.activation, op.gated,
             op.limit);
    }
  }

  LAMINA_INLINE void finish(Range done, Index first, Index width, const float* sums, const float* bias,
                            Activation activation, bool gated, float limit) const {
    const auto biased = [&](Index column) {
      return bias ? load(sums + column) + load(bias + column) : load(sums + column);
    };
    const float* residual = op.residual;
    float* out = op.out;
    const Index stride = out_stride;
    for (Index row = done.begin, at = out_offset + row * stride + first; row < done.end;
         ++row, at += stride, sums += kPanel) {
      for (Index column = 0; column < width; column += kLanes) {
        Vec y = activate(activation, limit ? min(splat(limit), biased(column)) : biased(column));
        if (gated) y *= limit ? clamp(biased(column + kPanel / 2), limit) : biased(column + kPanel / 2);
        if (residual) y += load(residual + at + column, width - column);
        store(out + at + column, y, width - column);
      }
    }
  }
};

}  // namespace

template <>
void run(const Linear& op, Worker& worker) {
  const Index tokens = worker.live(op.tokens), panels = ceil_div(op.weight.outputs, kPanel) / op.groups;
  const auto each_group = [&](bool streamed, auto visit) {
    for (Index index = 0; index < op.groups; ++index) {
      const Group group(op, index, tokens, panels);
      if (group.rows && group.is_streamed() == streamed) visit(group);
    }
  };
  Index streamed_panels = 0, chunked_rows = 0;
  each_group(true, [&](const Group&) { streamed_panels += panels; });
  each_group(false, [&](const Group& group) { chunked_rows += group.rows; });

  Range mine = worker.share(streamed_panels);  // counted from the group at hand
  each_group(true, [&](const Group& group) {
    const Index begin = std::max<Index>(mine.begin, 0), end = std::min(mine.end, panels);
    if (begin < end) group.stream({group.first_panel + begin, group.first_panel + end}, worker.scratch);
    mine = {mine.begin - panels, mine.end - panels};
  });
  if (!chunked_rows) return;

  mine = worker.share(chunked_rows);
  each_group(false, [&](const Group& group) {
    for (Index row = std::max<Index>(mine.begin, 0); row < std::min(mine.end, group.rows); ++row) {
      group.chunked().write(row, group.x + row * op.x_stride);
    }
    mine = {mine.begin - group.rows, mine.end - group.rows};
  });
  worker.barrier();

  // Each thread starts on an item of its own and holds its next ticket early, to prefetch that panel.
  Index item = worker.id, first_item = 0;
  each_group(false, [&](const Group& group) {
    const Index blocks = ceil_div(group.rows, kMaxBlockRows);
    const auto multiply = group.chunked().dot == Dot::amx ? multiply_tiles : multiply_block;
    for (Index next; item < first_item + blocks * panels; item = next) {
      next = worker.count + worker.ticket();
      multiply(group.chunked(), piece(group.rows, (item - first_item) / panels, blocks), group.weight(),
               group.first_panel + item % panels, group.first_panel + next % panels, worker.scratch, group);
    }
    first_item += blocks * panels;
  });
}

}  // namespace lamina::LAMINA_LEVEL
