// Shares attention out among the threads.
#include "attention.h"

#include <numeric>

namespace lamina::LAMINA_LEVEL {
namespace {

constexpr Index kMinKeysPerSplit = 32;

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
    const Index queries = run.tokens * group;
    const bool tiled = 4 * queries >= 3 * kQuerySlice;  // Fewer would leave too many lanes empty.
    const Index size = tiled ? kQueryBlock : group;
    for (Index kv_head = 0; kv_head < op.keys.heads; ++kv_head) {
      for (Index query = (queries - 1) / size * size; query >= 0; query -= size) {
        visit(run, kv_head, Range{query, std::min(query + size, queries)}, tiled);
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
  if (tasks >= 4 * threads) return 1;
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

void AttentionTask::emit(Index query, const float* values, Index stride, float peak, float total) const {
  const Index dim = op.values.dim, at = token(query) * op.queries.count + head(query);
  float* to = splits == 1 ? op.out + at * dim : partial(op, at, split, splits);
  const float scale = splits == 1 ? 1.0f / total : 1.0f;
  for (Index i = 0; i < dim; ++i) to[i] = values[i * stride] * scale;
  if (splits > 1) to[dim] = peak, to[dim + 1] = total;
}

template <>
void run(const Attention& op, Worker& worker) {
  const Index tokens = worker.live(op.placement.tokens), group = op.queries.count / op.keys.heads;
  const Index splits = choose_splits(op, tokens, worker.count);
  Index index = 0, mine = worker.id;
  each_task(op, tokens, [&](const Run& run, Index kv_head, Range queries, bool tiled) {
    for (Index split = 0; split < splits; ++split) {
      if (index++ != mine) continue;
      (tiled ? attend_tiled : attend_token)({op, run, kv_head, group, queries, split, splits},
                                            worker.scratch);
      mine = worker.count + worker.ticket();
    }
  });
  if (splits == 1) return;
  worker.barrier();
  const Range queries = worker.share(tokens * op.queries.count);
  for (Index query = queries.begin; query < queries.end; ++query) merge_splits(op, query, splits);
}

}  // namespace lamina::LAMINA_LEVEL
