// What the two attention paths share. Both walk the keys in blocks with a running softmax.
#pragma once

#include "functions.h"
#include "storage.h"

namespace lamina::LAMINA_LEVEL {

constexpr float kNoScore = -1e30f;  // Finite, so that a query which has seen nothing yet gives no NaN.
constexpr float kMasked = -__builtin_inff();
constexpr int kQuerySlice = 2 * kLanes, kQueryBlock = 96;

// The tokens that one row has in the step.
struct Run {
  Index first_token, tokens, row, first_position;
};

// Adjacent entries of a pair of stores.
struct KeyBlock {
  const Store *keys, *values;
  Index entry, count;
  Index position;  // of the first; kAlwaysSeen for pooled entries
};
constexpr Index kAlwaysSeen = -1;

// Room for a block of entries that cannot be used where they lie.
constexpr Index kMostKeys = 64, kSpareFloats = 2 * kMostKeys * kMaxHeadDim + 2 * kMaxHeadDim;

// Some queries of one run and KV head, against one of `splits` parts of the keys that they see.
// Query i is head i % group of token i / group.
struct AttentionTask {
  const Attention& op;
  Run run;
  Index kv_head, group;
  Range queries;
  Index split, splits;

  Index token(Index query) const { return run.first_token + query / group; }
  Index head(Index query) const { return kv_head * group + query % group; }
  Index position(Index query) const { return run.first_position + query / group; }

  Index first_visible(Index query) const {
    const Index p = position(query);
    return op.window ? std::max<Index>(0, p + 1 - op.window) : op.chunk ? p - p % op.chunk : 0;
  }

  Range key_positions() const {
    const Index first = first_visible(queries.begin);
    const Range part = piece(position(queries.end - 1) + 1 - first, split, splits);
    return {first + part.begin, first + part.end};
  }

  // Up to `most` keys from a position on; fewer where the ring wraps or the staged entries begin.
  KeyBlock block(Index from, Index most) const {
    if (op.staged_keys.data) {
      const Index into_run = from - run.first_position;
      if (into_run >= 0) {
        return {&op.staged_keys, &op.staged_values,
                op.staged_keys.entry(0, kv_head, run.first_token + into_run), most, from};
      }
      most = std::min(most, -into_run);
    }
    const Index slot = from % op.keys.slots;
    return {&op.keys, &op.values, op.keys.entry(run.row, kv_head, slot), std::min(most, op.keys.slots - slot),
            from};
  }

  KeyBlock first_block(Index most) const {
    const Range positions = key_positions();
    return block(positions.begin, std::min(most, positions.size()));
  }

  // Calls visit(block) for all that the queries see. `spare` has kSpareFloats.
  template <class Visit>
  LAMINA_INLINE void each_block(Index most, float* spare, Visit visit) const {
    const Range positions = key_positions();
    const Index pooled = op.pooled.data ? pooled_count() : 0;
    Store copies[2];
    for (Index position = positions.begin, pick = 0; position < positions.end || pick < pooled;) {
      const bool own = position < positions.end;
      KeyBlock next = own ? block(position, std::min(most, positions.end - position))
                          : pooled_block(pick, std::min(most, pooled - pick), spare, copies);
      (own ? position : pick) += next.count;
      if (op.key_bias) next = with_key_bias(next, spare, copies);
      visit(next);
    }
  }

  Index pooled_count() const;
  KeyBlock pooled_block(Index first, Index count, float* spare, Store* copies) const;
  KeyBlock with_key_bias(const KeyBlock& block, float* spare, Store* copies) const;

  // Hands over a query's weighted values, `stride` apart, with its largest score and its sum of weights.
  void emit(Index query, const float* values, Index stride, float peak, float total) const;
};

// Applies ALiBi and the soft cap to scaled scores. ALiBi is rounded as its checkpoints were trained: in
// bfloat16.
LAMINA_INLINE Vec adjust_scores(const Attention& op, Vec scores, Vec slopes, Vec key_positions) {
  const auto rounded = [](Vec x) { return from_bfloat16(to_bfloat16(x)); };
  if (op.slopes) scores += op.scale * rounded(rounded(slopes) * rounded(key_positions));
  return op.softcap ? op.softcap * tanh(scores / op.softcap) : scores;
}

LAMINA_INLINE Vec softmax_exp(const Attention& op, Vec x) {
  return op.fast_exp ? exp_of_negative<true>(x) : exp_of_negative(x);
}

// The heads of one token: channels across the lanes. `following` is what the thread will do afterwards.
void attend_token(const AttentionTask& task, const AttentionTask& following, float* scratch);
void attend_tiled(const AttentionTask& task, float* scratch);  // Up to kQueryBlock queries across the lanes.

}  // namespace lamina::LAMINA_LEVEL
