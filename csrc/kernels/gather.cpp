// Ops that gather rows by index.
#include "block_reader.h"

namespace lamina::LAMINA_ISA {

// The table is packed like any weight, so that a tied LM head shares it. A token's embedding is therefore one
// column of a panel.
template <>
void run(const Embedding& op, const Launch& launch) {
  const Index width = op.weight.in_features;
  with_panel(op.weight.format, [&](auto format) {
    using Panel = decltype(format);
    launch.pool.parallel_items(launch.active_tokens(op.tokens), [&](Index token, Worker) {
      BlockReader<Panel> reader(op.weight, op.ids[token] / kPanelOutputs);
      const int lane = op.ids[token] % kLanes;
      const int column = op.ids[token] % kPanelOutputs - lane;
      for (Index first = 0; first < width; first += kBlockK) {
        const int inputs = std::min<Index>(kBlockK, width - first);
        const std::byte* block = reader.read(first, inputs);
        for (int i = 0; i < inputs; ++i) {
          const std::byte* strip =
              block + Panel::kBlockHeaderBytes + i / Panel::kStripInputs * Panel::kStripBytes;
          const Vec w = Panel::widen(strip, i % Panel::kStripInputs, column) * Panel::scale(block, column);
          const Index index = token * width + first + i;
          op.out[index] = w[lane] * op.scale + (op.residual ? op.residual[index] : 0.0f);
        }
      }
    });
  });
}

template <>
void run(const Select& op, const Launch& launch) {
  launch.pool.parallel_items(launch.active_tokens(op.tokens), [&](Index token, Worker) {
    std::copy_n(op.x + op.indices[token] * op.width, op.width, op.out + token * op.width);
  });
}

}  // namespace lamina::LAMINA_ISA
