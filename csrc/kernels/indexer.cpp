// DeepSeek's indexer, which selects the entries that each token attends to.
#include "kv_storage.h"
#include "ops/deepseek_v4.h"

namespace lamina::LAMINA_ISA {
namespace {

// Takes four heads at a time, for reduce_sum4. Past the last head, that head is repeated and then ignored.
float index_score(const IndexerTopK& op, Index token, const float* entry) {
  const Index dim = op.entries.dim;
  const Index heads = op.queries.count;
  float score = 0;
  for (Index first = 0; first < heads; first += 4) {
    Vec acc[4] = {};
    for (Index i = 0; i < dim; i += kLanes) {
      unrolled<4>([&](int h) {
        const float* query = op.queries.at(token, std::min(first + h, heads - 1));
        acc[h] += load(query + i, dim - i) * load(entry + i, dim - i);
      });
    }
    const Float4 head_scores = reduce_sum4(acc[0], acc[1], acc[2], acc[3]);
    for (Index h = first; h < std::min(first + 4, heads); ++h) {
      score += op.weights[token * op.weight_stride + h] * std::max(head_scores[h - first], 0.0f);
    }
  }
  return __builtin_isnan(score) ? 0 : score;  // NaN would break the heap's ordering.
}

}  // namespace

template <>
void run(const IndexerTopK& op, const Launch& launch) {
  launch.pool.parallel_for(launch.active_tokens(op.batch.tokens), [&](Index token, Worker worker) {
    float* scores = op.scores + worker.id * op.entries.capacity;
    const auto better = [scores](int a, int b) {
      return scores[a] > scores[b] || (scores[a] == scores[b] && a < b);
    };
    const Index visible = std::min((op.batch.positions[token] + 1) / op.ratio, op.entries.capacity);
    std::int32_t* indices = op.out + token * op.top_k;
    std::int32_t* end = indices + op.top_k;
    for (Index i = 0; i < op.top_k; ++i) indices[i] = i < visible ? i : -1;
    if (visible <= op.top_k) return;
    for (Index i = 0; i < visible; ++i) {
      read_entries(op.entries, op.entries.entry(op.batch.slots[token], 0, i), 1, worker.scratch);
      scores[i] = index_score(op, token, worker.scratch);
    }
    std::make_heap(indices, end, better);  // with the worst on top
    for (Index i = op.top_k; i < visible; ++i) {
      if (!better(i, indices[0])) continue;
      std::pop_heap(indices, end, better);
      end[-1] = i;
      std::push_heap(indices, end, better);
    }
    std::sort(indices, end);
  });
}

}  // namespace lamina::LAMINA_ISA
