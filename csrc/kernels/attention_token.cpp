// Decode attention: entries are widened in registers, and heads that share them are served together.
#include "attention.h"

namespace lamina::LAMINA_LEVEL {
namespace {

constexpr int kKeys = kMostKeys;
constexpr int kMostHeads = kAccumulators / 4;

// scores[head][key] = queries[head] . keys[key]. The block's values are fetched meanwhile.
template <class Storage, int Heads>
void score_block(const float* queries, Index query_stride, const KeyBlock& block, float* scores) {
  using Code = typename Storage::Code;
  const Index dim = block.keys->dim, stride = block.keys->stride;
  const Code* keys = codes<Storage>(*block.keys, block.entry);
  const Code* values = codes<Storage>(*block.values, block.entry);
  const Index value_bytes = block.values->stride * sizeof(Code);
  for (Index first = 0; first < block.count; first += 4) {
    for (Index b = 0; b < 4 * value_bytes; b += kLine) prefetch(values, first * value_bytes + b);
    const Code* key[4];  // Past the block's end the last key stands in; its scores are masked.
    for (int k = 0; k < 4; ++k) key[k] = keys + std::min(first + k, block.count - 1) * stride;
    Vec acc[Heads][4] = {};
    const auto add = [&](Index i, Index count) LAMINA_INLINED {
      unrolled<4>([&](int k) LAMINA_INLINED {
        const Vec channels = Storage::read(key[k] + i, count);
        for (int h = 0; h < Heads; ++h) acc[h][k] += load(queries + h * query_stride + i) * channels;
      });
    };
    Index i = 0;
    for (; i + kLanes <= dim; i += kLanes) add(i, kLanes);
    if (__builtin_expect(i < dim, 0)) add(i, dim - i);
    unrolled<Heads>([&](int h) LAMINA_INLINED {
      store(scores + h * kKeys + first, sums(acc[h][0], acc[h][1], acc[h][2], acc[h][3]));
    });
  }
}

// The keys that the thread will need next, fetched while it weighs values: memory is then busy all the time.
struct ComingKeys {
  const std::byte *next, *last;

  ComingKeys(const KeyBlock& block, Index code_bytes) {
    const Index bytes = block.keys->stride * code_bytes;
    next = block.keys->data + block.entry * bytes, last = next + block.count * bytes - 1;
  }
  LAMINA_INLINE void fetch(int bytes) {
    for (int line = 0; line < bytes; line += kLine) prefetch(next, line);
    next = last - next > bytes ? next + bytes : next;
  }
};

// out[head][Vectors * kLanes] += weights[head] . values, where the last vector has `count` channels
template <class Storage, int Heads, int Vectors>
LAMINA_INLINE void weigh_channels(const float* weights, const typename Storage::Code* values, Index keys,
                                  Index stride, Index count, float* out, Index out_stride,
                                  ComingKeys& coming) {
  Vec acc[Heads][Vectors] = {};
#pragma GCC unroll 2
  for (Index key = 0; key < keys; ++key, values += stride) {
    coming.fetch(Vectors * kLanes * sizeof *values);
    unrolled<Vectors>([&](int v) LAMINA_INLINED {
      const Vec channels = Storage::read(values + v * kLanes, v == Vectors - 1 ? count : kLanes);
      for (int h = 0; h < Heads; ++h) acc[h][v] += weights[h * kKeys + key] * channels;
    });
  }
  unrolled<Heads * Vectors>([&](int i) LAMINA_INLINED {
    float* to = out + i / Vectors * out_stride + i % Vectors * kLanes;
    store(to, load(to) + acc[i / Vectors][i % Vectors]);
  });
}

template <class Storage, int Heads>
void weigh_block(const float* weights, const KeyBlock& block, const KeyBlock& next, float* out,
                 Index out_stride) {
  ComingKeys coming(next, sizeof(typename Storage::Code));
  const Index dim = block.values->dim, stride = block.values->stride;
  const auto* values = codes<Storage>(*block.values, block.entry);
  Index i = 0;
  for (; i + 4 * kLanes <= dim; i += 4 * kLanes) {
    weigh_channels<Storage, Heads, 4>(weights, values + i, block.count, stride, kLanes, out + i, out_stride,
                                      coming);
  }
  for (; i < dim; i += kLanes) {
    weigh_channels<Storage, Heads, 1>(weights, values + i, block.count, stride, dim - i, out + i, out_stride,
                                      coming);
  }
}

// An entry's scale is applied to its score or its weight, rather than to each of its channels.
template <class Storage>
LAMINA_INLINE void apply_scales(const Store& from, const KeyBlock& block, Index heads, float* scores) {
  if constexpr (Storage::kScaled) {
    for (Index key = 0; key < block.count; key += kLanes) {
      prefetch(from.scales + block.entry + key, kKeys * sizeof *from.scales);
      const Vec scales =
          BFloat16Storage::read(from.scales + block.entry + key, block.count - key) * Storage::kGain;
      for (Index h = 0; h < heads; ++h)
        store(scores + h * kKeys + key, load(scores + h * kKeys + key) * scales);
    }
  }
}

struct RunningSoftmax {
  float peak = kNoScore, total = 0;

  // Turns one head's scores into weights in place, and rescales what it has gathered so far.
  void add(const Attention& op, Index head, Index position, Index count, float* scores, float* out,
           Index width) {
    Vec peaks = splat(peak), totals{};
    for (int key = 0; key < count; key += kLanes) {
      const Ints keys = lane_indices() + key;
      const Vec positions = __builtin_convertvector(keys + int(position), Vec);
      Vec s = adjust_scores(op, load(scores + key), splat(op.slopes ? op.slopes[head] : 0), positions);
      s = keys < int(count) ? s : splat(kMasked);
      store(scores + key, s);
      peaks = max(s, peaks);
    }
    const float new_peak = largest(peaks);
    for (Index key = 0; key < count; key += kLanes) {
      const Vec weights = softmax_exp(op, load(scores + key) - new_peak);
      store(scores + key, weights);
      totals += weights;
    }
    if (new_peak > peak) {
      const Vec decay = exp(splat(peak - new_peak));
      for (Index i = 0; i < width; i += kLanes) store(out + i, load(out + i) * decay);
      total *= decay[0];
      peak = new_peak;
    }
    total += sum(totals);
  }
};

}  // namespace

void attend_token(const AttentionTask& task, const AttentionTask& following, float* scratch) {
  const Attention& op = task.op;
  const Index heads = task.group, key_width = round_up(op.keys.dim, kLanes),
              width = round_up(op.values.dim, kLanes);
  float* queries = scratch;                  // [heads, key_width]
  float* out = queries + heads * key_width;  // [heads, width]
  float* scores = out + heads * width;       // [kMostHeads, kKeys]
  RunningSoftmax softmax[kQuerySlice];
  for (Index h = 0; h < heads; ++h) {
    const float* query = op.queries.at(task.token(task.queries.begin), task.head(h));
    for (Index i = 0; i < key_width; i += kLanes) {
      store(queries + h * key_width + i, load(query + i, op.keys.dim - i) * op.scale);
    }
  }
  std::fill_n(out, heads * width + kMostHeads * kKeys, 0.0f);

  const Index passes = ceil_div(heads, kMostHeads), last = task.key_positions().end;
  task.each_block(kKeys, scores + kMostHeads * kKeys, [&](const KeyBlock& block) {
    const Index end = block.position + block.count;
    const KeyBlock next = block.position != kAlwaysSeen && end < last
                              ? task.block(end, std::min<Index>(kKeys, last - end))
                              : following.first_block(kKeys);
    for (Index pass = 0; pass < passes; ++pass) {
      const Range part = piece(heads, pass, passes);
      with_storage(block.keys->format, [&](auto storage) {
        with_constant<kMostHeads>(part.size(), [&](auto count) {
          score_block<decltype(storage), count>(queries + part.begin * key_width, key_width, block, scores);
          apply_scales<decltype(storage)>(*block.keys, block, count, scores);
          for (Index h = part.begin; h < part.end; ++h) {
            softmax[h].add(op, task.head(h), block.position, block.count, scores + (h - part.begin) * kKeys,
                           out + h * width, width);
          }
          apply_scales<decltype(storage)>(*block.values, block, count, scores);
          weigh_block<decltype(storage), count>(scores, block, next, out + part.begin * width, width);
        });
      });
    }
  });
  for (Index h = 0; h < heads; ++h) {
    task.emit(task.queries.begin + h, out + h * width, 1, softmax[h].peak, softmax[h].total);
  }
}

}  // namespace lamina::LAMINA_LEVEL
