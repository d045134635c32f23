#pragma once

#include "bfloat12.h"
#include "grouped.h"

namespace lamina::LAMINA_ISA {

// Gives a panel's K blocks in turn, in the layout of with_panel's type: bfloat12 is expanded to bfloat16, and
// the grouped formats to float32.
template <class Panel>
class BlockReader {
 public:
  BlockReader(const PackedWeight& weight, Index panel)
      : weight_(weight),
        panel_(weight.panels + panel * weight.panel_bytes),
        end_(panel_ + weight.panel_bytes),
        next_(panel_) {
    if (is_compressed()) {
      compressed_ = Bfloat12Reader(weight, panel);
      next_ = compressed_.strip;
    } else if (has_groups()) {
      next_ = first_block(weight, panel_);
    }
  }

  Index stored_bytes() const {
    if (has_groups()) return weight_.scaling.block_bytes;
    return is_compressed() ? kBlockBytes<Panel> * 3 / 4 : kBlockBytes<Panel>;
  }
  // Where the block after the one that is about to be read is stored. It may be the next panel's first.
  const std::byte* following() const { return next_ + std::min<Index>(stored_bytes(), end_ - next_); }
  // How often reading so many inputs calls on_strip().
  Index strips_to_expand(Index inputs) const {
    return is_compressed() ? ceil_div(inputs, Bfloat12Reader::kStripInputs) : 0;
  }

  template <class OnStrip>
  LAMINA_INLINE const std::byte* read(Index first, Index inputs, OnStrip on_strip) {
    const std::byte* block = next_;
    next_ = following();
    if (is_compressed()) {
      compressed_.expand(first, inputs, expanded_, on_strip);
    } else if (has_groups()) {
      expand_grouped_block(weight_, panel_, block, inputs, reinterpret_cast<float*>(expanded_));
    } else {
      return block;
    }
    return expanded_;
  }
  const std::byte* read(Index first, Index inputs) {
    return read(first, inputs, [] {});
  }

 private:
  bool is_compressed() const {
    return std::is_same_v<Panel, BFloat16Panel> && weight_.format == Format::bfloat12;
  }
  bool has_groups() const { return std::is_same_v<Panel, Float32Panel> && is_grouped(weight_.format); }

  const PackedWeight& weight_;
  const std::byte *panel_, *end_, *next_;
  Bfloat12Reader compressed_{};
  alignas(kCacheLine) std::byte expanded_[kBlockBytes<Panel>];
};

}  // namespace lamina::LAMINA_ISA
