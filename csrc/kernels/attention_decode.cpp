// Attention for one token, which is bound by memory bandwidth. Channels lie across the lanes. Each entry is
// widened in registers, and used there for all the query heads that share its KV head.
#include "attention.h"

namespace lamina::LAMINA_ISA {
namespace {

constexpr int kBlockKeys = kMaxBlockKeys;
constexpr int kMaxPassHeads = kAccumulators / 4;  // A head takes four accumulators.

// scores[head][key] = queries[head] . keys[key], four keys at a time. Meanwhile it prefetches the block's
// values.
template <class Storage, int HeadCount>
void score_block(const float* queries, Index query_stride, const KeyBlock& block, float* scores) {
  using Code = typename Storage::Code;
  const Index dim = block.keys->dim;
  const Index stride = block.keys->stride;
  const Code* keys = codes<Storage>(*block.keys, block.entry);
  const Code* values = codes<Storage>(*block.values, block.entry);
  const Index value_bytes = block.values->stride * sizeof(Code);
  for (Index first = 0; first < block.count; first += 4) {
    for (Index b = 0; b < 4 * value_bytes; b += kCacheLine) prefetch(values, first * value_bytes + b);
    const Code* key[4];  // Past the block's end the last key is repeated, and its scores are masked later.
    for (int k = 0; k < 4; ++k) key[k] = keys + std::min(first + k, block.count - 1) * stride;
    Vec acc[HeadCount][4] = {};
    const auto add = [&](Index i, Index count) LAMINA_ALWAYS_INLINE {
      unrolled<4>([&](int k) LAMINA_ALWAYS_INLINE {
        const Vec channels = Storage::read(key[k] + i, count);
        for (int h = 0; h < HeadCount; ++h) acc[h][k] += load(queries + h * query_stride + i) * channels;
      });
    };
    Index i = 0;
    for (; i + kLanes <= dim; i += kLanes) add(i, kLanes);
    if (__builtin_expect(i < dim, 0)) add(i, dim - i);
    unrolled<HeadCount>([&](int h) LAMINA_ALWAYS_INLINE {
      store(scores + h * kBlockKeys + first, reduce_sum4(acc[h][0], acc[h][1], acc[h][2], acc[h][3]));
    });
  }
}

// Prefetches the next block's keys while this block's values are summed, so that memory is never idle.
struct KeyPrefetcher {
  const std::byte *next, *last;

  KeyPrefetcher(const KeyBlock& block, Index code_bytes) {
    const Index key_bytes = block.keys->stride * code_bytes;
    next = block.keys->data + block.entry * key_bytes;
    last = next + block.count * key_bytes - 1;
  }
  LAMINA_INLINE void advance(int bytes) {
    for (int line = 0; line < bytes; line += kCacheLine) prefetch(next, line);
    next = last - next > bytes ? next + bytes : next;
  }
  // The next block may be longer than this one.
  void finish() {
    for (; next <= last; next += kCacheLine) prefetch(next, 0);
  }
};

// out[head] += weights[head] @ values, for `Vectors` vectors of channels. The last one has `count` channels.
template <class Storage, int HeadCount, int Vectors>
LAMINA_INLINE void accumulate_channels(const float* weights, const typename Storage::Code* values, Index keys,
                                       Index stride, Index count, float* out, Index out_stride,
                                       KeyPrefetcher& prefetcher) {
  Vec acc[HeadCount][Vectors] = {};
#pragma GCC unroll 2
  for (Index key = 0; key < keys; ++key, values += stride) {
    prefetcher.advance(Vectors * kLanes * sizeof *values);
    unrolled<Vectors>([&](int v) LAMINA_ALWAYS_INLINE {
      const Vec channels = Storage::read(values + v * kLanes, v == Vectors - 1 ? count : kLanes);
      for (int h = 0; h < HeadCount; ++h) acc[h][v] += weights[h * kBlockKeys + key] * channels;
    });
  }
  unrolled<HeadCount * Vectors>([&](int i) LAMINA_ALWAYS_INLINE {
    const int h = i / Vectors;
    const int v = i % Vectors;
    float* to = out + h * out_stride + v * kLanes;
    store(to, load(to) + acc[h][v]);
  });
}

template <class Storage, int HeadCount>
void accumulate_values(const float* weights, const KeyBlock& block, const KeyBlock& next_block, float* out,
                       Index out_stride) {
  KeyPrefetcher prefetcher(next_block, sizeof(typename Storage::Code));
  const Index dim = block.values->dim;
  const Index stride = block.values->stride;
  const auto* values = codes<Storage>(*block.values, block.entry);
  Index i = 0;
  for (; i + 4 * kLanes <= dim; i += 4 * kLanes) {
    accumulate_channels<Storage, HeadCount, 4>(weights, values + i, block.count, stride, kLanes, out + i,
                                               out_stride, prefetcher);
  }
  for (; i < dim; i += kLanes) {
    accumulate_channels<Storage, HeadCount, 1>(weights, values + i, block.count, stride, dim - i, out + i,
                                               out_stride, prefetcher);
  }
  prefetcher.finish();
}

// An entry's scale is applied once, to its score or its weight, rather than to each of its channels.
template <class Storage>
LAMINA_INLINE void apply_scales(const KVTensor& cache, const KeyBlock& block, Index heads, float* scores) {
  if constexpr (Storage::kScaled) {
    for (Index key = 0; key < block.count; key += kLanes) {
      prefetch(cache.scales + block.entry + key, kBlockKeys * sizeof *cache.scales);
      const Vec scales =
          BFloat16Storage::read(cache.scales + block.entry + key, block.count - key) * Storage::kRescale;
      for (Index h = 0; h < heads; ++h) {
        store(scores + h * kBlockKeys + key, load(scores + h * kBlockKeys + key) * scales);
      }
    }
  }
}

LAMINA_INLINE Vec softmax_exp(const Attention& op, Vec x) {
  return op.fast_exp ? exp_unclamped<true>(x) : exp_unclamped(x);
}

// The state of one head's softmax.
struct OnlineSoftmax {
  float max_score = kInitialMax;
  float weight_sum = 0;

  // Turns a block's scores into weights in place, and rescales `out` if the block raises the maximum.
  void update(const Attention& op, Index head, Index position, Index count, float* scores, float* out,
              Index width) {
    Vec maxima = splat(max_score);
    Vec sums{};
    for (int key = 0; key < count; key += kLanes) {
      const VecI32 keys = lane_indices() + key;
      const Vec positions = __builtin_convertvector(keys + int(position), Vec);
      Vec score = adjust_scores(op, load(scores + key), splat(op.alibi_slopes ? op.alibi_slopes[head] : 0),
                                positions);
      score = keys < int(count) ? score : splat(kMasked);
      store(scores + key, score);
      maxima = max(score, maxima);
    }
    const float new_max = reduce_max(maxima);
    for (Index key = 0; key < count; key += kLanes) {
      const Vec weights = softmax_exp(op, load(scores + key) - new_max);
      store(scores + key, weights);
      sums += weights;
    }
    if (new_max > max_score) {
      const Vec rescale = exp(splat(max_score - new_max));
      for (Index i = 0; i < width; i += kLanes) store(out + i, load(out + i) * rescale);
      weight_sum *= rescale[0];
      max_score = new_max;
    }
    weight_sum += reduce_sum(sums);
  }
};

}  // namespace

void attend_decode(const AttentionTask& task, const AttentionTask& next_task, float* scratch) {
  const Attention& op = task.op;
  const Index heads = task.heads_per_kv;
  const Index key_width = round_up(op.keys.dim, kLanes);
  const Index value_width = round_up(op.values.dim, kLanes);
  float* queries = scratch;                   // [heads, key_width]
  float* out = queries + heads * key_width;   // [heads, value_width]
  float* scores = out + heads * value_width;  // [kMaxPassHeads, kBlockKeys]
  OnlineSoftmax softmax[kTileQueries];        // With that many heads, the prefill kernel would have the task.
  for (Index h = 0; h < heads; ++h) {
    const float* query = op.queries.at(task.token(task.queries.begin), task.head(h));
    for (Index i = 0; i < key_width; i += kLanes) {
      store(queries + h * key_width + i, load(query + i, op.keys.dim - i) * op.scale);
    }
  }
  std::fill_n(out, heads * value_width + kMaxPassHeads * kBlockKeys, 0.0f);

  // Heads that do not fit the registers take further passes over a block, which by then is in cache.
  const Index passes = ceil_div(heads, kMaxPassHeads);
  const Index keys_end = task.key_positions().end;
  task.for_each_block(kBlockKeys, scores + kMaxPassHeads * kBlockKeys, [&](const KeyBlock& block) {
    const Index block_end = block.position + block.count;
    const KeyBlock next_block =
        block.position != kAlwaysVisible && block_end < keys_end
            ? task.block_at(block_end, std::min<Index>(kBlockKeys, keys_end - block_end))
            : next_task.first_block(kBlockKeys);
    for (Index pass = 0; pass < passes; ++pass) {
      const Range part = split_range(heads, pass, passes);
      with_storage(block.keys->format, [&](auto storage) {
        using Storage = decltype(storage);
        with_constant<kMaxPassHeads>(part.size(), [&](auto count) {
          score_block<Storage, count>(queries + part.begin * key_width, key_width, block, scores);
          apply_scales<Storage>(*block.keys, block, count, scores);
          for (Index h = part.begin; h < part.end; ++h) {
            softmax[h].update(op, task.head(h), block.position, block.count,
                              scores + (h - part.begin) * kBlockKeys, out + h * value_width, value_width);
          }
          apply_scales<Storage>(*block.values, block, count, scores);
          accumulate_values<Storage, count>(scores, block, next_block, out + part.begin * value_width,
                                            value_width);
        });
      });
    }
  });
  for (Index h = 0; h < heads; ++h) {
    task.write_result(task.queries.begin + h, out + h * value_width, 1, softmax[h].max_score,
                      softmax[h].weight_sum);
  }
}

}  // namespace lamina::LAMINA_ISA
