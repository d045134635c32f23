// Compresses panels of bfloat16 weights into bfloat12.
#include "bfloat12.h"

#include <numeric>

namespace lamina::LAMINA_ISA {
namespace {

constexpr int kStripWeights = Bfloat12Reader::kStripWeights;
constexpr int kExponents = 8;  // in the table, each with both signs

// The first of the adjacent exponents that cover the most of a sample of the weights.
int choose_exponents(const std::uint16_t* weights, Index count) {
  constexpr int kSampleStep = 13;  // Odd, so that it meets every column.
  int histogram[128] = {};
  for (Index i = 0; i < count; i += kSampleStep) ++histogram[weights[i] >> 8 & 127];
  int best = 0;
  int most = 0;
  for (int first = 0; first + kExponents <= 128; ++first) {
    const int covered = std::accumulate(histogram + first, histogram + first + kExponents, 0);
    if (covered > most) {
      best = first;
      most = covered;
    }
  }
  return best;
}

// Returns whether it has exceptions. The loops are plain, so that the compiler vectorizes them.
bool compress_strip(const std::uint16_t* weights, std::uint8_t first_exponent,
                    std::uint8_t* __restrict strip) {
  std::uint16_t reordered[kStripWeights];
  for (int quad = 0; quad < kPanelOutputs / 4; ++quad) {
    for (int pair = 0; pair < 2; ++pair) {
      std::memcpy(reordered + quad * 16 + pair * 8, weights + pair * 2 * kPanelOutputs + quad * 8, 16);
    }
  }
  std::uint8_t indices[kStripWeights];
  std::uint8_t all_bits = 0;
  for (int i = 0; i < kStripWeights; ++i) {
    const std::uint8_t high = reordered[i] >> 8;
    const std::uint8_t exponent = (high & 127) - first_exponent;
    all_bits |= exponent;
    indices[i] = (exponent & 7) | (high >> 4 & 8);
    strip[i] = reordered[i];
  }
  for (int i = 0; i < kStripWeights / 2; ++i)
    strip[kStripWeights + i] = indices[i] | indices[kStripWeights / 2 + i] << 4;
  return all_bits >= kExponents;
}

// Returns how many words it wrote to `exceptions`.
Index compress_panel(const std::uint16_t* weights, Index count, std::byte* to, std::uint32_t* exceptions) {
  const int first_exponent = choose_exponents(weights, count);
  Bfloat12Header header{};
  for (int i = 0; i < 2 * kExponents; ++i)
    header.high_bytes[i] = i / kExponents << 7 | (first_exponent + i % kExponents);
  store(to, header);
  auto* strip = reinterpret_cast<std::uint8_t*>(to + sizeof header);
  Index written = 0;
  for (Index first = 0; first < count; first += kStripWeights, strip += Bfloat12Reader::kStripBytes) {
    if (!compress_strip(weights + first, first_exponent, strip)) continue;
    for (Index i = first; i < first + kStripWeights; ++i) {
      const int high = weights[i] >> 8;
      if (unsigned((high & 127) - first_exponent) >= kExponents) exceptions[written++] = i << 8 | high;
    }
  }
  exceptions[written++] = kNoMoreExceptions;
  return written;
}

}  // namespace

template <>
void run(const CompressPanels& op, const Launch& launch) {
  const Index count = op.inputs * kPanelOutputs;
  const Index panel_bytes = sizeof(Bfloat12Header) + count * 3 / 2;
  launch.pool.parallel_for(op.panels, [&](Index panel, Worker) {
    op.counts[panel] = compress_panel(op.bfloat16 + panel * count, count, op.bfloat12 + panel * panel_bytes,
                                      op.exceptions + panel * (count + 1));
  });
}

}  // namespace lamina::LAMINA_ISA
