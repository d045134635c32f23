// Prefill attention. Queries lie across the lanes, so both products broadcast cache entries as they are
// stored, and the softmax never adds across a vector.
#include "attention.h"

namespace lamina::LAMINA_LEVEL {
namespace {

constexpr int kKeys = 48, kVectors = kQuerySlice / kLanes, kTileRows = kAccumulators / kVectors;
static_assert((2 * kQueryBlock + kKeys) * kMaxHeadDim + kKeys * kQueryBlock + kSpareFloats <= kScratchFloats);

// Scores: out[key] = entries[key] . b. Otherwise: out[channel] = keep * out[channel] + entries[:, channel] .
// b. b and out are slices wide.
template <bool Scores, int Rows>
LAMINA_INLINE void tile(const float* entries, Index dim, const float* b, Index inner, const Vec* keep,
                        float* out) {
  Vec acc[Rows][kVectors];
  const auto each_sum = [&](auto body) LAMINA_INLINED {
    unrolled<Rows * kVectors>([&](int i) LAMINA_INLINED { body(i / kVectors, i % kVectors); });
  };
  each_sum(
      [&](int r, int v) { acc[r][v] = Scores ? Vec{} : keep[v] * load(out + r * kQuerySlice + v * kLanes); });
#pragma GCC unroll 8
  for (Index i = 0; i < inner; ++i, entries += Scores ? 1 : dim, b += kQuerySlice) {
    each_sum([&](int r, int v)
                 LAMINA_INLINED { acc[r][v] += entries[Scores ? r * dim : r] * load(b + v * kLanes); });
  }
  each_sum([&](int r, int v) { store(out + r * kQuerySlice + v * kLanes, acc[r][v]); });
}

template <bool Scores>
void product(const float* entries, Index dim, Index keys, const float* b, const Vec* keep, float* out) {
  const Index rows = Scores ? keys : dim, tiles = ceil_div(rows, kTileRows), fewest = rows / tiles;
  for (Index t = 0; t < tiles; ++t) {  // Near-equal tiles: a last one of a few rows would stall.
    with_constant<kTileRows>(fewest + (t < rows - fewest * tiles), [&](auto count) {
      tile<Scores, count>(entries, dim, b, Scores ? dim : keys, keep, out);
      entries += Scores ? count * dim : count, out += count * kQuerySlice;
    });
  }
}

// kQuerySlice queries, one to a lane. Lanes past the last query repeat it.
struct Slice {
  float *queries, *out, *scores;         // [key dim], [value dim] and [kKeys], each times kQuerySlice
  Ints first[kVectors], last[kVectors];  // The positions that each query sees.
  Vec slopes[kVectors], peak[kVectors], total[kVectors], decay[kVectors];

  void start(const AttentionTask& task, Index first_query) {
    const Attention& op = task.op;
    for (int lane = 0; lane < kQuerySlice; ++lane) {
      const Index query = std::min(first_query + lane, task.queries.end - 1), head = task.head(query);
      const float* q = op.queries.at(task.token(query), head);
      for (Index i = 0; i < op.keys.dim; ++i) queries[i * kQuerySlice + lane] = q[i] * op.scale;
      first[lane / kLanes][lane % kLanes] = task.first_visible(query);
      last[lane / kLanes][lane % kLanes] = task.position(query);
      slopes[lane / kLanes][lane % kLanes] = op.slopes ? op.slopes[head] : 0;
    }
    for (int v = 0; v < kVectors; ++v) peak[v] = splat(kNoScore), total[v] = Vec{};
    std::fill_n(out, op.values.dim * kQuerySlice, 0.0f);
  }

  // How many keys of a block matter to some query here, counting from the block's start.
  Index needed(Index position, Index count) const {
    if (position == kAlwaysSeen) return count;
    if (position + count <= first[0][0]) return 0;
    return std::clamp<Index>(last[kVectors - 1][kLanes - 1] + 1 - position, 0, count);
  }

  // Turns scores into weights in place; `decay` is what the earlier blocks' results must be multiplied by.
  void soften(const Attention& op, int position, int count) {
    const bool all_seen = position == kAlwaysSeen ||
                          (position >= first[kVectors - 1][kLanes - 1] && position + count - 1 <= last[0][0]);
    const bool plain = all_seen && !op.slopes && !op.softcap;
    for (int key = 0; key < count && !plain; ++key) {
      for (int v = 0; v < kVectors; ++v) {
        Vec s = adjust_scores(op, load(score(key, v)), slopes[v], splat(position + key));
        if (!all_seen)
          s = first[v] > position + key ? splat(kMasked) : last[v] < position + key ? splat(kMasked) : s;
        store(score(key, v), s);
      }
    }
    op.fast_exp ? exponentiate<true>(count) : exponentiate<false>(count);
  }

  float* score(int key, int v) const { return scores + key * kQuerySlice + v * kLanes; }

  template <bool Fast>
  void exponentiate(int count) {
    float *const begin = scores, *const end = score(count, 0);
    Vec peaks[kVectors], sums[kVectors] = {};
    std::copy_n(peak, kVectors, peaks);
#pragma GCC unroll 4
    for (const float* s = begin; s < end; s += kQuerySlice) {
      for (int v = 0; v < kVectors; ++v) peaks[v] = max(load(s + v * kLanes), peaks[v]);
    }
    for (float* s = begin; s < end; s += kQuerySlice) {
      unrolled<kVectors>([&](int v) LAMINA_INLINED {
        const Vec weights = exp_of_negative<Fast>(load(s + v * kLanes) - peaks[v]);
        store(s + v * kLanes, weights), sums[v] += weights;
      });
    }
    for (int v = 0; v < kVectors; ++v) {
      decay[v] = exp(peak[v] - peaks[v]);
      total[v] = total[v] * decay[v] + sums[v], peak[v] = peaks[v];
    }
  }
};

}  // namespace

void attend_tiled(const AttentionTask& task, float* scratch) {
  const Attention& op = task.op;
  const Index key_dim = op.keys.dim, value_dim = op.values.dim,
              count = ceil_div(task.queries.size(), kQuerySlice);
  Slice slices[kQueryBlock / kQuerySlice];
  for (Index s = 0; s < count; ++s, scratch += (key_dim + value_dim + kKeys) * kQuerySlice) {
    slices[s].queries = scratch;
    slices[s].out = scratch + key_dim * kQuerySlice;
    slices[s].scores = scratch + (key_dim + value_dim) * kQuerySlice;
    slices[s].start(task, task.queries.begin + s * kQuerySlice);
  }
  float* widened = scratch;  // [kKeys, dim]: a block's keys, then its values

  task.each_block(kKeys, widened + kKeys * kMaxHeadDim, [&](const KeyBlock& block) {
    const Index position = block.position;
    read_entries(*block.keys, block.entry, block.count, widened);
    for (Slice* slice = slices; slice < slices + count; ++slice) {
      if (const Index keys = slice->needed(position, block.count)) {
        product<true>(widened, key_dim, keys, slice->queries, nullptr, slice->scores);
        slice->soften(op, position, keys);
      }
    }
    read_entries(*block.values, block.entry, block.count, widened);
    for (Slice* slice = slices; slice < slices + count; ++slice) {
      if (const Index keys = slice->needed(position, block.count)) {
        product<false>(widened, value_dim, keys, slice->scores, slice->decay, slice->out);
      }
    }
  });
  for (Index i = 0; i < task.queries.size(); ++i) {
    const Slice& slice = slices[i / kQuerySlice];
    const Index lane = i % kQuerySlice, v = lane / kLanes;
    task.emit(task.queries.begin + i, slice.out + lane, kQuerySlice, slice.peak[v][lane % kLanes],
              slice.total[v][lane % kLanes]);
  }
}

}  // namespace lamina::LAMINA_LEVEL
