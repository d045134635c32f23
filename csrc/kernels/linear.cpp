#include "functions.h"
#include "matmul.h"

namespace lamina::LAMINA_LEVEL {
namespace {

struct LinearEpilogue final : Epilogue {
  const Linear& op;
  explicit LinearEpilogue(const Linear& op) : op(op) {}

  void operator()(Index panel, Range rows, const float* sums) const override {
    const Index columns = op.gated ? kPanel / 2 : kPanel, first = panel * columns;
    const auto biased = [&](Index column) {
      return op.bias ? load(sums + column) + load(op.bias + panel * kPanel + column) : load(sums + column);
    };
    for (Index row = rows.begin; row < rows.end; ++row, sums += kPanel) {
      for (Index column = 0; column < columns && first + column < op.width; column += kLanes) {
        const Index at = row * op.width + first + column, left = op.width - first - column;
        Vec y = activate(op.activation, biased(column));
        if (op.gated) y *= biased(column + kPanel / 2);
        if (op.residual) y += load(op.residual + at, left);
        store(op.out + at, y, left);
      }
    }
  }
};

}  // namespace

template <>
void run(const Linear& op, Worker& worker) {
  const Index tokens = worker.live(op.tokens), panels = ceil_div(op.weight.outputs, kPanel);
  const LinearEpilogue finish(op);
  if (tokens <= kFewRows)
    return multiply_few(op.x, tokens, op.x_stride, op.weight, worker.share(panels), finish);

  const ChunkedRows x{op.workspace, tokens, op.weight.inputs};
  const Range mine = worker.share(tokens);
  for (Index token = mine.begin; token < mine.end; ++token) x.write(token, op.x + token * op.x_stride);
  worker.barrier();

  // Each thread starts on an item of its own and holds its next ticket early, to prefetch that panel.
  const Index blocks = ceil_div(tokens, kMaxBlockRows);
  for (Index item = worker.id, next; item < blocks * panels; item = next) {
    next = worker.count + worker.ticket();
    multiply_block(x, piece(tokens, item / panels, blocks), op.weight, item % panels, next % panels,
                   worker.scratch, finish);
  }
}

}  // namespace lamina::LAMINA_LEVEL
