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

  ChunkedRows chunked() const {
    const Index inputs = op.weight.inputs;
    const Dot dot = kHasPairs && rows > kNarrowRows ? op.dot : Dot::float32;
    return {op.workspace + first_row * round_up(inputs, kChunk), rows, inputs, dot};
  }

  void operator()(Index panel, Range done, const float* sums) const override {
    const Index columns = op.gated ? kPanel / 2 : kPanel, first = (panel - first_panel) * columns;
    const auto biased = [&](Index column) {
      return op.bias ? load(sums + column) + load(op.bias + panel * kPanel + column) : load(sums + column);
    };
    for (Index row = done.begin; row < done.end; ++row, sums += kPanel) {
      for (Index column = 0; column < columns && first + column < op.width; column += kLanes) {
        const Index at = out_offset + row * out_stride + first + column, left = op.width - first - column;
        Vec y = activate(op.activation, op.limit ? min(splat(op.limit), biased(column)) : biased(column));
        if (op.gated)
          y *= op.limit ? clamp(biased(column + kPanel / 2), op.limit) : biased(column + kPanel / 2);
        if (op.residual) y += load(op.residual + at, left);
        store(op.out + at, y, left);
      }
    }
  }
};

}  // namespace

template <>
void run(const Linear& op, Worker& worker) {
  const Index tokens = worker.live(op.tokens), panels = ceil_div(op.weight.outputs, kPanel) / op.groups;
  const auto each_group = [&](bool with_few_rows, auto visit) {
    for (Index index = 0; index < op.groups; ++index) {
      const Group group(op, index, tokens, panels);
      if (group.rows && (group.rows <= kFewRows) == with_few_rows) visit(group);
    }
  };
  Index streamed_panels = 0, chunked_rows = 0;
  each_group(true, [&](const Group&) { streamed_panels += panels; });
  each_group(false, [&](const Group& group) { chunked_rows += group.rows; });

  Range mine = worker.share(streamed_panels);  // counted from the group at hand
  each_group(true, [&](const Group& group) {
    const Index begin = std::max<Index>(mine.begin, 0), end = std::min(mine.end, panels);
    const Range own{group.first_panel + begin, group.first_panel + end};
    if (begin < end) multiply_few(group.x, group.rows, op.x_stride, op.weight, own, group);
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
    for (Index next; item < first_item + blocks * panels; item = next) {
      next = worker.count + worker.ticket();
      multiply_block(group.chunked(), piece(group.rows, (item - first_item) / panels, blocks), op.weight,
                     group.first_panel + item % panels, group.first_panel + next % panels, worker.scratch,
                     group);
    }
    first_item += blocks * panels;
  });
}

}  // namespace lamina::LAMINA_LEVEL
