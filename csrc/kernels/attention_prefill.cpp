// Attention for many queries, which is bound by arithmetic. Each query has a lane of its own, so the softmax
// never adds across a vector.
#include "attention_matmul.h"

namespace lamina::LAMINA_ISA {
namespace {

constexpr int kBlockKeys = kMaxBlockKeys;
constexpr int kVectors = kQueryVectors;
static_assert((2 * kMaxTaskQueries + kBlockKeys) * kMaxHeadDim + kBlockKeys * kMaxTaskQueries +
                  kBlockBufferFloats <=
              kScratchFloats);

// With fewer queries, rounding a block to int16 costs what it saves. With fewer keys, attention is a small
// part of a step.
constexpr Index kMinInt16Queries = 48;
constexpr Index kMinInt16Keys = 256;
// A score in int16 is off by about 1.3e-5 of the product of its query's and its key's norms. Where that
// product is larger than this, as with outlier channels, the scores are computed in float32.
constexpr float kMaxInt16NormProduct = 256;
constexpr int kMaxInt16Dim = 256;

bool uses_int16(const AttentionTask& task) {
  const Attention& op = task.op;
  const bool suits_head = op.keys.dim % 16 == 0 && std::max(op.keys.dim, op.values.dim) <= kMaxInt16Dim;
  return allows_int16(kIsa, op.compute_type) && !op.batch_invariant && suits_head &&
         task.queries.size() >= kMinInt16Queries && task.key_positions().size() >= kMinInt16Keys;
}

// An operand in int16.
template <int MaxFloats, int MaxScales>
struct Rounded {
  alignas(kCacheLine) float words[MaxFloats / 2];
  alignas(kCacheLine) float scales[MaxScales];

  Operand operand() const { return {words, scales}; }
  float largest_norm(Index count) const { return *std::max_element(scales, scales + count) * kInt16Norm; }
};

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

  const bool is_int16 = uses_int16(task);
  Rounded<kMaxInt16Dim * kTileQueries, kTileQueries> queries[kMaxTaskQueries / kTileQueries];
  Rounded<kBlockKeys * kMaxInt16Dim, kMaxInt16Dim> entries;
  Rounded<kBlockKeys * kTileQueries, kTileQueries> weights;
  float query_norm = 0;
  for (Index t = 0; is_int16 && t < tile_count; ++t) {
    columns_to_int16(tiles[t].queries, key_dim, kTileQueries, queries[t].words, queries[t].scales);
    query_norm = std::max(query_norm, queries[t].largest_norm(kTileQueries));
  }

  task.for_each_block(kBlockKeys, widened + kBlockKeys * kMaxHeadDim, [&](const KeyBlock& block) {
    read_entries(*block.keys, block.entry, block.count, widened);
    if (is_int16) rows_to_int16(widened, block.count, key_dim, entries.words, entries.scales);
    const bool scores_in_int16 =
        is_int16 && query_norm * entries.largest_norm(block.count) <= kMaxInt16NormProduct;
    for (Index t = 0; t < tile_count; ++t) {
      QueryTile& tile = tiles[t];
      const Index keys = tile.keys_needed(block.position, block.count);
      if (!keys) continue;
      if (scores_in_int16) {
        matmul<true, true>(entries.operand(), key_dim, keys, queries[t].operand(), nullptr, tile.scores);
      } else {
        matmul<true, false>({widened}, key_dim, keys, {tile.queries}, nullptr, tile.scores);
      }
      tile.softmax(op, block.position, keys);
    }

    read_entries(*block.values, block.entry, block.count, widened);
    if (is_int16) columns_to_int16(widened, block.count, value_dim, entries.words, entries.scales);
    for (Index t = 0; t < tile_count; ++t) {
      QueryTile& tile = tiles[t];
      const Index keys = tile.keys_needed(block.position, block.count);
      if (!keys) continue;
      if (is_int16) {
        columns_to_int16(tile.scores, keys, kTileQueries, weights.words, weights.scales);
        matmul<false, true>(entries.operand(), value_dim, keys, weights.operand(), tile.rescale, tile.out);
      } else {
        matmul<false, false>({widened}, value_dim, keys, {tile.scores}, tile.rescale, tile.out);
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
