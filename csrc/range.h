// Indices, and ranges of them.
#pragma once

#include <cstdint>

namespace lamina {

using Index = std::int64_t;

struct Range {
  Index begin, end;
  Index size() const { return end - begin; }
};

// The index-th of `parts` near-equal parts of [0, count).
inline Range split_range(Index count, Index index, Index parts) {
  return {count * index / parts, count * (index + 1) / parts};
}

}  // namespace lamina
