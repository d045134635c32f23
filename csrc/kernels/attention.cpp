// Shares attention out among the threads.
#include "attention.h"

#include <numeric>
#include <optional>

namespace lamina::LAMINA_LEVEL {
namespace {

constexpr Index kMinKeysPerSplit = 32;

Store float_store(float* data, Index dim) {
  return {reinterpret_cast<std::byte*>(data), nullptr, 0, Format::float32, 1, kMostKeys, dim, dim};
}

// One split's result for one query: its weighted values, its largest score, its sum of weights.
float* partial(const Attention& op, Index query, Index split, Index splits) {
  return op.workspace + (query * splits + split) * (op.values.dim + 2);
}

// Calls visit(run, kv_head, queries, tiled) for every piece of work, a row's costliest first.
template <class Visit>
void each_task(const Attention& op, Index tokens, Visit visit) {
  const Index group = op.queries.count / op.keys.heads;
  const std::int32_t* rows = op.placement.rows;
  for (Index first = 0, end; first < tokens; first = end) {
    for (end = first + 1; end < tokens && rows[end] == rows[first];) ++end;
    const Run run{first, end - first, rows[first], op.placement.positions[first]};
    // Each token sees pooled entries of its own, so with those a task never spans two.
    const Index queries = run.tokens * group, span = op.pooled.data ? group : queries;
    const bool tiled = 4 * span >= 3 * kQuerySlice;  // Fewer would leave too many lanes empty.
    const Index size = !tiled ? group : run.tokens == 1 ? kQuerySlice : kQueryBlock;
    for (Index kv_head = 0; kv_head < op.keys.heads; ++kv_head) {
      for (Index base = queries - span; base >= 0; base -= span) {
        for (Index query = (span - 1) / size * size; query >= 0; query -= size) {
          visit(run, kv_head, Range{base + query, base + std::min(query + size, span)}, tiled);
        }
      }
    }
  }
}

// With few tasks, each is cut along its keys until all threads have equal shares.
Index choose_splits(const Attention& op, Index tokens, Index threads) {
  Index tasks = 0, longest = 0;
  each_task(op, tokens, [&](const Run& run, Index, Range, bool) {
    ++tasks;
    longest = std::max(longest, std::min(run.first_position + run.tokens, op.keys.slots));
  });
  if (tasks >= 4 * threads || op.pooled.data || op.sinks) return 1;
  const Index room = op.workspace_floats / (tokens * op.queries.count * (op.values.dim + 2));
  return std::max<Index>(1, std::min({threads / std::gcd(tasks, threads), longest / kMinKeysPerSplit, room}));
}

void merge_splits(const Attention& op, Index query, Index splits) {
  const Index dim = op.values.dim;
  float peak = kNoScore, total = 0;
  for (Index s = 0; s < splits; ++s) peak = std::max(peak, partial(op, query, s, splits)[dim]);
  float* out = op.out + query * dim;
  std::fill_n(out, dim, 0.0f);
  for (Index s = 0; s < splits; ++s) {
    const float* part = partial(op, query, s, splits);
    const float weight = exp(splat(part[dim] - peak))[0];
    total += weight * part[dim + 1];
    for (Index i = 0; i < dim; ++i) out[i] += weight * part[i];
  }
  for (Index i = 0; i < dim; ++i) out[i] /= total;
}

}  // namespace

Index AttentionTask::pooled_count() const {
  const Index passed = std::min((position(queries.begin) + 1) / op.rate, op.pooled.slots);
  return op.picks ? std::min(passed, op.top_k) : passed;
}

KeyBlock AttentionTask::pooled_block(Index first, Index count, float* spare, Store* copies) const {
  if (!op.picks) return {&op.pooled, &op.pooled, op.pooled.entry(run.row, 0, first), count, kAlwaysSeen};
  const std::int32_t* picks = op.picks + token(queries.begin) * op.top_k + first;
  for (Index i = 0; i < count; ++i) {
    const Index slot = std::clamp<Index>(picks[i], 0, op.pooled.slots - 1);
    read_entries(op.pooled, op.pooled.entry(run.row, 0, slot), 1, spare + i * op.pooled.dim);
  }
  copies[0] = float_store(spare, op.pooled.dim);
  return {copies, copies, 0, count, kAlwaysSeen};
}

KeyBlock AttentionTask::with_key_bias(const KeyBlock& block, float* spare, Store* copies) const {
  const Index dim = op.keys.dim, pairs = dim / 2;
  float *keys = spare, *values = keys + kMostKeys * dim, *bias = values + kMostKeys * op.values.dim,
        *turn = bias + dim;
  read_entries(*block.keys, block.entry, block.count, keys);
  read_entries(*block.values, block.entry, block.count, values);
  // The bias is rotated to the block's first position, and from there one position at a time.
  const auto rotate = [pairs](const float* from, const float* by, float* to) {
    for (Index i = 0; i < pairs; ++i) {
      const float a = from[i], b = from[pairs + i], cos = by[i], sin = by[pairs + i];
      to[i] = a * cos - b * sin, to[pairs + i] = b * cos + a * sin;
    }
  };
  const auto set_turn = [&](Index steps) {
    for (Index i = 0; i < pairs; ++i) {
      const float angle = float(steps) * op.frequencies[i];
      turn[i] = __builtin_cosf(angle), turn[pairs + i] = __builtin_sinf(angle);
    }
  };
  set_turn(block.position);
  rotate(op.key_bias + kv_head * dim, turn, bias);
  set_turn(1);
  for (float* key = keys; key < keys + block.count * dim; key += dim) {
    for (Index i = 0; i < dim; ++i) key[i] += bias[i];
    rotate(bias, turn, bias);
  }
  copies[0] = float_store(keys, dim), copies[1] = float_store(values, op.values.dim);
  return {copies, copies + 1, 0, block.count, block.position};
}

void AttentionTask::emit(Index query, const float* values, Index stride, float peak, float total) const {
  const Index dim = op.values.dim, at = token(query) * op.queries.count + head(query);
  float* to = splits == 1 ? op.out + at * dim : partial(op, at, split, splits);
  if (op.sinks) total += exp(splat(op.sinks[head(query)] - peak))[0];
  const float scale = splits == 1 ? 1.0f / total : 1.0f;
  for (Index i = 0; i < dim; ++i) to[i] = values[i * stride] * scale;
  if (splits > 1) to[dim] = peak, to[dim + 1] = total;
}

template <>
void run(const Attention& op, Worker& worker) {
  const Index tokens = worker.live(op.placement.tokens), group = op.queries.count / op.keys.heads;
  const Index splits = choose_splits(op, tokens, worker.count);
  Index index = 0, mine = worker.id;
  std::optional<AttentionTask> held;  // A decode task waits until the next is known, to prefetch for that.
  each_task(op, tokens, [&](const Run& run, Index kv_head, Range queries, bool tiled) {
    for (Index split = 0; split < splits; ++split) {
      if (index++ != mine) continue;
      const AttentionTask task{op, run, kv_head, group, queries, split, splits};
      if (tiled) {
        attend_tiled(task, worker.scratch);
      } else {
        if (held) attend_token(*held, task, worker.scratch);
        held.emplace(task);
      }
      // The second task is fixed like the first, or an early thread would hold two while a late one had none.
      mine = mine < worker.count ? mine + worker.count : 2 * worker.count + worker.ticket();
    }
  });
  if (held) attend_token(*held, *held, worker.scratch);
  if (splits == 1) return;
  worker.barrier();
  const Range queries = worker.share(tokens * op.queries.count);
  for (Index query = queries.begin; query < queries.end; ++query) merge_splits(op, query, splits);
}

}  // namespace lamina::LAMINA_LEVEL
