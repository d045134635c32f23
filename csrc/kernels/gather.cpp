// Ops that gather rows by index.
#include "panels.h"

namespace lamina::LAMINA_ISA {

// The table is packed like any weight, so that a tied LM head shares it. A token's embedding is therefore one
// column of a panel.
template <>
void run(const Embedding& op, Worker& worker) {
  const Index width = op.weight.in_features;
  const Range tokens = worker.share(worker.active_tokens(op.tokens));
  with_panel(op.weight.format, [&](auto format) {
    using Panel = decltype(format);
    for (Index token = tokens.begin; token < tokens.end; ++token) {
      const std::byte* panel = op.weight.panels + op.ids[token] / kPanelOutputs * op.weight.panel_bytes;
      const int column = op.ids[token] % kPanelOutputs;
      const int lane = column % kLanes;
      for (Index i = 0; i < width; ++i) {
        const std::byte* block = panel + Panel::kPanelHeaderBytes + i / kBlockK * kBlockBytes<Panel>;
        const std::byte* strip =
            block + Panel::kBlockHeaderBytes + i % kBlockK / Panel::kStripInputs * Panel::kStripBytes;
        const Vec w = Panel::widen(strip, i % Panel::kStripInputs, column - lane) *
                      Panel::scale(panel, block, i % kBlockK, column - lane);
        op.out[token * width + i] =
            w[lane] * op.scale + (op.residual ? op.residual[token * width + i] : 0.0f);
      }
    }
  });
}

template <>
void run(const Select& op, Worker& worker) {
  const Range tokens = worker.share(worker.active_tokens(op.tokens));
  for (Index token = tokens.begin; token < tokens.end; ++token) {
    std::copy_n(op.x + op.indices[token] * op.width, op.width, op.out + token * op.width);
  }
}

}  // namespace lamina::LAMINA_ISA
