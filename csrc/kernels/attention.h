// What the prefill and decode kernels share. Both walk the keys in blocks with an online softmax, as
// FlashAttention does, so the matrix of scores is never stored.
#pragma once

#include "kv_storage.h"
#include "vector_math.h"

namespace lamina::LAMINA_ISA {

constexpr float kInitialMax = -1e30f;  // Finite, so that a query which has seen no key yet gives no NaN.
constexpr float kMasked = -__builtin_inff();

// The prefill kernel multiplies a tile of queries at a time, and shares each key block among a task's tiles.
constexpr int kTileQueries = 2 * kLanes;
constexpr int kMaxTaskQueries = 96;

constexpr Index kMaxBlockKeys = 64;
// Room for a key block that cannot be used in place: its keys, its values, a key bias, and a cos and sin.
constexpr Index kBlockBufferFloats = 2 * kMaxBlockKeys * kMaxHeadDim + 2 * kMaxHeadDim;

// The tokens that one sequence has in the batch.
struct Sequence {
  Index first_token, tokens, slot, first_position;
};

// Adjacent entries of one KV head.
struct KeyBlock {
  const KVTensor *keys, *values;
  Index entry, count;
  Index position;  // of the first entry, or kAlwaysVisible
};
constexpr Index kAlwaysVisible = -1;  // Compressed entries need no mask.

// Some queries of one sequence and KV head, against one of `splits` parts of the keys that they see. Queries
// are numbered token by token, and within a token by head.
struct AttentionTask {
  const Attention& op;
  Sequence sequence;
  Index kv_head, heads_per_kv;
  Range queries;
  bool is_prefill;  // which kernel takes it
  Index split = 0;
  Index splits = 1;

  Index token(Index query) const { return sequence.first_token + query / heads_per_kv; }
  Index head(Index query) const { return kv_head * heads_per_kv + query % heads_per_kv; }
  Index position(Index query) const { return sequence.first_position + query / heads_per_kv; }

  Index first_visible(Index query) const {
    const Index own = position(query);
    if (op.window) return std::max<Index>(0, own + 1 - op.window);
    if (op.chunk) return own - own % op.chunk;
    return 0;
  }

  Range key_positions() const {
    if (op.only_compressed) return {0, 0};
    const Index first = first_visible(queries.begin);
    const Range part = split_range(position(queries.end - 1) + 1 - first, split, splits);
    return {first + part.begin, first + part.end};
  }

  // Up to `max_keys` keys from position `from` on; fewer at the end of a page or a ring, or of the cached
  // keys.
  KeyBlock block_at(Index from, Index max_keys) const {
    if (op.staged_keys.data) {
      const Index staged_index = from - sequence.first_position;
      if (staged_index >= 0) {
        const Index entry = op.staged_keys.entry(0, kv_head, sequence.first_token + staged_index);
        return {&op.staged_keys, &op.staged_values, entry, max_keys, from};
      }
      max_keys = std::min(max_keys, -staged_index);
    }
    const Index offset = from % op.keys.capacity;
    const Index entry = op.keys.entry(sequence.slot, kv_head, offset);
    return {&op.keys, &op.values, entry, std::min(max_keys, op.keys.adjacent(offset)), from};
  }

  KeyBlock first_block(Index max_keys) const {
    const Range positions = key_positions();
    return block_at(positions.begin, std::min(max_keys, positions.size()));
  }

  // Calls visit(block) for all that the queries see: the cache, and then the compressed entries. It is one
  // loop so that `visit` is inlined once. `buffer` has kBlockBufferFloats.
  template <class Visit>
  LAMINA_INLINE void for_each_block(Index max_keys, float* buffer, Visit visit) const {
    const Range positions = key_positions();
    const Index compressed = op.compressed.data ? compressed_count() : 0;
    KVTensor views[2];  // of the keys and values in `buffer`
    Index position = positions.begin;
    Index compressed_index = 0;
    while (position < positions.end || compressed_index < compressed) {
      KeyBlock block;
      if (position < positions.end) {
        const Index count = std::min(max_keys, positions.end - position);
        block =
            op.batch_invariant ? aligned_block(position, count, buffer, views) : block_at(position, count);
        if (op.key_bias) block = with_key_bias(position, block.count, buffer, views);
        position += block.count;
      } else {
        block = compressed_block(compressed_index, std::min(max_keys, compressed - compressed_index), buffer,
                                 views);
        compressed_index += block.count;
      }
      visit(block);
    }
  }

  Index compressed_count() const;
  KeyBlock compressed_block(Index first, Index count, float* buffer, KVTensor* views) const;
  KeyBlock aligned_block(Index from, Index max_keys, float* buffer, KVTensor* views) const;
  KeyBlock with_key_bias(Index from, Index count, float* buffer, KVTensor* views) const;

  // Takes a query's weighted sum of values, with its channels `stride` apart, and the state of its softmax.
  void write_result(Index query, const float* values, Index stride, float max_score, float weight_sum) const;
};

// Applies ALiBi and the soft cap to scaled scores. ALiBi is rounded to bfloat16, as it was when its
// checkpoints were trained.
LAMINA_INLINE Vec adjust_scores(const Attention& op, Vec scores, Vec slopes, Vec key_positions) {
  const auto rounded = [](Vec x) { return from_bfloat16(to_bfloat16(x)); };
  if (op.alibi_slopes) scores += op.scale * rounded(rounded(slopes) * rounded(key_positions));
  return op.softcap ? op.softcap * tanh(scores / op.softcap) : scores;
}

// One token's heads. `next_task` is what this thread will likely do next, and its first keys are prefetched.
void attend_decode(const AttentionTask& task, const AttentionTask& next_task, float* scratch);

// Up to kMaxTaskQueries queries. It also takes a single token, if that has enough heads to fill the lanes.
void attend_prefill(const AttentionTask& task, float* scratch);

}  // namespace lamina::LAMINA_ISA
