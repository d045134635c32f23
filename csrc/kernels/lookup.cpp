#include "panels.h"

namespace lamina::LAMINA_LEVEL {

// A table is packed like any matrix, so that a tied head shares it: a token's row is one column of a panel.
template <>
void run(const Embedding& op, Worker& worker) {
  const Index width = op.weight.inputs;
  const Range tokens = worker.share(worker.live(op.tokens));
  with_panel(op.weight.format, [&](auto format) {
    using Panel = decltype(format);
    for (Index token = tokens.begin; token < tokens.end; ++token) {
      const std::byte* panel = op.weight.panels + op.ids[token] / kPanel * op.weight.panel_bytes;
      const int column = op.ids[token] % kPanel, lane = column % kLanes;
      for (Index i = 0; i < width; ++i) {
        const std::byte* chunk = panel + Panel::kPanelHeader + i / kChunk * kChunkBytes<Panel>;
        const std::byte* group = chunk + Panel::kHeader + i % kChunk / Panel::kDepth * Panel::kBytes;
        const Vec w = Panel::widen(group, i % Panel::kDepth, column - lane) *
                      Panel::scale(panel, chunk, i % kChunk, column - lane);
        op.out[token * width + i] =
            w[lane] * op.scale + (op.residual ? op.residual[token * width + i] : 0.0f);
      }
    }
  });
}

template <>
void run(const Select& op, Worker& worker) {
  const Range tokens = worker.share(worker.live(op.tokens));
  for (Index token = tokens.begin; token < tokens.end; ++token) {
    std::copy_n(op.x + op.indices[token] * op.width, op.width, op.out + token * op.width);
  }
}

}  // namespace lamina::LAMINA_LEVEL
