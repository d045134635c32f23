// Attention for many queries, which is bound by arithmetic. Each query has a lane of its own, so both matmuls
// broadcast cache entries in the order they are stored, and the softmax never adds across a vector.
#include "attention.h"

namespace lamina::LAMINA_ISA {
namespace {

constexpr int kBlockKeys = kMaxBlockKeys;
constexpr int kVectors = kTileQueries / kLanes;
constexpr int kTileRows = kAccumulators / kVectors;
static_assert((2 * kMaxTaskQueries + kBlockKeys) * kMaxHeadDim + kBlockKeys * kMaxTaskQueries +
                  kBlockBufferFloats <=
              kScratchFloats);

// Rows of either matmul. `entries` is [keys, dim], and the rows of b and out are kTileQueries wide.
//   Q @ K.T (IsQK):  out[key] = entries[key, :] @ b
//   P @ V:           out[channel] = rescale * out[channel] + entries[:, channel] @ b
template <bool IsQK, int Rows>
LAMINA_INLINE void multiply_tile(const float* entries, Index dim, const float* b, Index inner,
                                 const Vec* rescale, float* out) {
  Vec acc[Rows][kVectors];
  const auto for_each_sum = [&](auto body) LAMINA_ALWAYS_INLINE {
    unrolled<Rows * kVectors>([&](int i) LAMINA_ALWAYS_INLINE { body(i / kVectors, i % kVectors); });
  };
  for_each_sum([&](int r, int v) {
    acc[r][v] = IsQK ? Vec{} : rescale[v] * load(out + r * kTileQueries + v * kLanes);
  });
#pragma GCC unroll 8
  for (Index i = 0; i < inner; ++i, entries += IsQK ? 1 : dim, b += kTileQueries) {
    for_each_sum([&](int r, int v) LAMINA_ALWAYS_INLINE {
      acc[r][v] += entries[IsQK ? r * dim : r] * load(b + v * kLanes);
    });
  }
  for_each_sum([&](int r, int v) { store(out + r * kTileQueries + v * kLanes, acc[r][v]); });
}

// The tiles get near-equal numbers of rows: a last one of a few would have too few independent sums to hide a
// multiply-add's latency.
template <bool IsQK>
void matmul(const float* entries, Index dim, Index keys, const float* b, const Vec* rescale, float* out) {
  const Index rows = IsQK ? keys : dim;
  const Index tiles = ceil_div(rows, kTileRows);
  const Index min_rows = rows / tiles;
  const Index taller_tiles = rows - min_rows * tiles;
  for (Index t = 0; t < tiles; ++t) {
    with_constant<kTileRows>(min_rows + (t < taller_tiles ? 1 : 0), [&](auto count) {
      multiply_tile<IsQK, count>(entries, dim, b, IsQK ? dim : keys, rescale, out);
      entries += IsQK ? count * dim : count;
      out += count * kTileQueries;
    });
  }
}

// kTileQueries queries, one in each lane, with their online softmax. Lanes past the last query repeat it.
struct QueryTile {
  float* queries;                                          // [key dim, kTileQueries]
  float* out;                                              // [value dim, kTileQueries]
  float* scores;                                           // [kBlockKeys, kTileQueries]
  VecI32 first_visible[kVectors], last_visible[kVectors];  // positions
  Vec slopes[kVectors], max_score[kVectors], weight_sum[kVectors];
  Vec rescale[kVectors];  // What `out` must be multiplied by, now that the latest block has raised max_score.

  void start(const AttentionTask& task, Index first_query) {
    const Attention& op = task.op;
    for (int lane = 0; lane < kTileQueries; ++lane) {
      const Index query = std::min(first_query + lane, task.queries.end - 1);
      const Index head = task.head(query);
      const float* q = op.queries.at(task.token(query), head);
      for (Index i = 0; i < op.keys.dim; ++i) queries[i * kTileQueries + lane] = q[i] * op.scale;
      first_visible[lane / kLanes][lane % kLanes] = task.first_visible(query);
      last_visible[lane / kLanes][lane % kLanes] = task.position(query);
      slopes[lane / kLanes][lane % kLanes] = op.alibi_slopes ? op.alibi_slopes[head] : 0;
    }
    for (int v = 0; v < kVectors; ++v) {
      max_score[v] = splat(kInitialMax);
      weight_sum[v] = Vec{};
    }
    std::fill_n(out, op.values.dim * kTileQueries, 0.0f);
  }

  // How many keys of a block, from its start, must be multiplied. No query here sees the rest.
  Index keys_needed(Index position, Index count) const {
    if (position == kAlwaysVisible) return count;
    if (position + count <= first_visible[0][0]) return 0;
    return std::clamp<Index>(last_visible[kVectors - 1][kLanes - 1] + 1 - position, 0, count);
  }

  // Turns a block's scores into weights, in place.
  void softmax(const Attention& op, int position, int count) {
    const bool all_visible =
        position == kAlwaysVisible ||
        (position >= first_visible[kVectors - 1][kLanes - 1] && position + count - 1 <= last_visible[0][0]);
    if (!all_visible || op.alibi_slopes || op.softcap) {
      for (int key = 0; key < count; ++key) {
        for (int v = 0; v < kVectors; ++v) {
          Vec score = adjust_scores(op, load(score_at(key, v)), slopes[v], splat(position + key));
          if (!all_visible) {
            score = last_visible[v] < position + key ? splat(kMasked) : score;
            score = first_visible[v] > position + key ? splat(kMasked) : score;
          }
          store(score_at(key, v), score);
        }
      }
    }
    if (op.fast_exp) {
      exponentiate<true>(count);
    } else {
      exponentiate<false>(count);
    }
  }

  float* score_at(int key, int v) const { return scores + key * kTileQueries + v * kLanes; }

  template <bool Fast>
  void exponentiate(int count) {
    float* const begin = scores;
    float* const end = score_at(count, 0);
    Vec new_max[kVectors];
    Vec block_sum[kVectors] = {};
    std::copy_n(max_score, kVectors, new_max);
#pragma GCC unroll 4
    for (const float* s = begin; s < end; s += kTileQueries) {
      for (int v = 0; v < kVectors; ++v) new_max[v] = max(load(s + v * kLanes), new_max[v]);
    }
    for (float* s = begin; s < end; s += kTileQueries) {
      unrolled<kVectors>([&](int v) LAMINA_ALWAYS_INLINE {
        const Vec weights = exp_unclamped<Fast>(load(s + v * kLanes) - new_max[v]);
        store(s + v * kLanes, weights);
        block_sum[v] += weights;
      });
    }
    for (int v = 0; v < kVectors; ++v) {
      rescale[v] = exp(max_score[v] - new_max[v]);
      weight_sum[v] = weight_sum[v] * rescale[v] + block_sum[v];
      max_score[v] = new_max[v];
    }
  }
};

}  // namespace

void attend_prefill(const AttentionTask& task, float* scratch) {
  const Attention& op = task.op;
  const Index key_dim = op.keys.dim;
  const Index value_dim = op.values.dim;
  const Index tile_count = ceil_div(task.queries.size(), kTileQueries);
  QueryTile tiles[kMaxTaskQueries / kTileQueries];
  for (Index t = 0; t < tile_count; ++t) {
    tiles[t].queries = scratch;
    tiles[t].out = scratch + key_dim * kTileQueries;
    tiles[t].scores = scratch + (key_dim + value_dim) * kTileQueries;
    tiles[t].start(task, task.queries.begin + t * kTileQueries);
    scratch += (key_dim + value_dim + kBlockKeys) * kTileQueries;
  }
  // [kBlockKeys, dim]: a block's keys and then its values, widened to float32 once for all the tiles.
  float* widened = scratch;

  task.for_each_block(kBlockKeys, widened + kBlockKeys * kMaxHeadDim, [&](const KeyBlock& block) {
    const Index position = block.position;
    read_entries(*block.keys, block.entry, block.count, widened);
    for (QueryTile* tile = tiles; tile < tiles + tile_count; ++tile) {
      if (const Index keys = tile->keys_needed(position, block.count)) {
        matmul<true>(widened, key_dim, keys, tile->queries, nullptr, tile->scores);
        tile->softmax(op, position, keys);
      }
    }
    read_entries(*block.values, block.entry, block.count, widened);
    for (QueryTile* tile = tiles; tile < tiles + tile_count; ++tile) {
      if (const Index keys = tile->keys_needed(position, block.count)) {
        matmul<false>(widened, value_dim, keys, tile->scores, tile->rescale, tile->out);
      }
    }
  });
  for (Index i = 0; i < task.queries.size(); ++i) {
    const QueryTile& tile = tiles[i / kTileQueries];
    const Index lane = i % kTileQueries;
    const Index v = lane / kLanes;
    task.write_result(task.queries.begin + i, tile.out + lane, kTileQueries, tile.max_score[v][lane % kLanes],
                      tile.weight_sum[v][lane % kLanes]);
  }
}

}  // namespace lamina::LAMINA_ISA
