// Cuts attention into tasks, and shares them among the threads.
#include "attention.h"

#include <numeric>
#include <vector>

namespace lamina::LAMINA_ISA {
namespace {

constexpr Index kMinKeysPerSplit = 32;

KVTensor block_view(float* data, Format format, Index dim) {
  KVTensor view{};
  view.data = reinterpret_cast<std::byte*>(data);
  view.format = format;
  view.dim = dim;
  view.stride = dim;
  return view;
}

KVTensor float32_view(float* data, Index dim) { return block_view(data, Format::float32, dim); }

// Copies entries as they are stored.
void copy_entries(const KVTensor& from, Index from_entry, Index count, const KVTensor& to, Index to_entry) {
  with_storage(from.format, [&](auto storage) {
    using Storage = decltype(storage);
    for (Index i = 0; i < count; ++i) {
      std::copy_n(codes<Storage>(from, from_entry + i), from.dim, codes<Storage>(to, to_entry + i));
    }
    if constexpr (Storage::kScaled) std::copy_n(from.scales + from_entry, count, to.scales + to_entry);
  });
}

// One split's result for one query: its weighted sum of values, its largest score, and its sum of weights.
float* partial_result(const Attention& op, Index query, Index split, Index splits) {
  return op.workspace + (query * splits + split) * (op.values.dim + 2);
}

// A sequence's last queries see the most keys, so they come first, which leaves the cheap tasks to even out
// the threads at the end.
std::vector<AttentionTask> list_tasks(const Attention& op, Index tokens) {
  std::vector<AttentionTask> tasks;
  const Index heads_per_kv = op.queries.count / op.keys.heads;
  const std::int32_t* slots = op.batch.slots;
  const auto is_wanted = [&](const AttentionTask& task) {
    return !op.wanted || std::any_of(op.wanted, op.wanted + op.num_wanted, [&](Index token) {
      return token >= task.token(task.queries.begin) && token <= task.token(task.queries.end - 1);
    });
  };
  for (Index first = 0; first < tokens;) {
    Index end = first + 1;
    while (end < tokens && slots[end] == slots[first]) ++end;
    const Sequence sequence{first, end - first, slots[first], op.batch.positions[first]};
    const Index queries = sequence.tokens * heads_per_kv;
    // How many queries may share a task. It is one token's if each sees its own compressed entries, or must
    // round as it would alone.
    const Index shareable = op.compressed.data || op.batch_invariant ? heads_per_kv : queries;
    // With fewer, the prefill kernel would leave too many lanes idle.
    const bool is_prefill = 4 * shareable >= 3 * kTileQueries;
    Index task_size = heads_per_kv;
    if (is_prefill) task_size = shareable == heads_per_kv ? kTileQueries : kMaxTaskQueries;
    for (Index kv_head = 0; kv_head < op.keys.heads; ++kv_head) {
      for (Index base = queries - shareable; base >= 0; base -= shareable) {
        for (Index query = (shareable - 1) / task_size * task_size; query >= 0; query -= task_size) {
          const Range own{base + query, base + std::min(query + task_size, shareable)};
          const AttentionTask task{op, sequence, kv_head, heads_per_kv, own, is_prefill};
          if (is_wanted(task)) tasks.push_back(task);
        }
      }
    }
    first = end;
  }
  return tasks;
}

// With few tasks, each is split along its keys until all the threads have equal shares, as in Flash-Decoding.
Index choose_splits(const Attention& op, const std::vector<AttentionTask>& tasks, Index tokens,
                    Index threads) {
  const Index count = tasks.size();
  if (count >= 4 * threads || op.compressed.data || op.sinks || op.batch_invariant || op.wanted) return 1;
  Index max_keys = 0;
  for (const AttentionTask& task : tasks) {
    max_keys =
        std::max(max_keys, std::min(task.sequence.first_position + task.sequence.tokens, op.keys.capacity));
  }
  const Index room = op.workspace_floats / (tokens * op.queries.count * (op.values.dim + 2));
  return std::max<Index>(1,
                         std::min({threads / std::gcd(count, threads), max_keys / kMinKeysPerSplit, room}));
}

void merge_splits(const Attention& op, Index query, Index splits) {
  const Index dim = op.values.dim;
  float max_score = kInitialMax;
  float weight_sum = 0;
  for (Index s = 0; s < splits; ++s) {
    max_score = std::max(max_score, partial_result(op, query, s, splits)[dim]);
  }
  float* out = op.out + query * dim;
  std::fill_n(out, dim, 0.0f);
  for (Index s = 0; s < splits; ++s) {
    const float* part = partial_result(op, query, s, splits);
    const float rescale = exp(splat(part[dim] - max_score))[0];
    weight_sum += rescale * part[dim + 1];
    for (Index i = 0; i < dim; ++i) out[i] += rescale * part[i];
  }
  for (Index i = 0; i < dim; ++i) out[i] /= weight_sum;
}

}  // namespace

Index AttentionTask::compressed_count() const {
  const Index visible = std::min((position(queries.begin) + 1) / op.compress_ratio, op.compressed.capacity);
  return op.indices ? std::min(visible, op.top_k) : visible;
}

// Entries that the indexer selected are scattered, so they are gathered into `buffer`.
KeyBlock AttentionTask::compressed_block(Index first, Index count, float* buffer, KVTensor* views) const {
  const KVTensor& entries = op.compressed;
  if (!op.indices) return {&entries, &entries, entries.entry(sequence.slot, 0, first), count, kAlwaysVisible};
  const std::int32_t* indices = op.indices + token(queries.begin) * op.top_k + first;
  for (Index i = 0; i < count; ++i) {
    const Index offset = std::clamp<Index>(indices[i], 0, entries.capacity - 1);
    read_entries(entries, entries.entry(sequence.slot, 0, offset), 1, buffer + i * entries.dim);
  }
  views[0] = float32_view(buffer, entries.dim);
  views[1] = views[0];
  views[1].dim = op.values.dim;  // In MLA the values are the first channels.
  return {views, views + 1, 0, count, kAlwaysVisible};
}

// The softmax rounds at each block's end, so for batch invariance blocks end at fixed positions. Where the
// memory of one has a seam, it is gathered into `buffer`.
KeyBlock AttentionTask::aligned_block(Index from, Index max_keys, float* buffer, KVTensor* views) const {
  const Index count = std::min(max_keys, kMaxBlockKeys - from % kMaxBlockKeys);
  const KeyBlock in_place = block_at(from, count);
  if (in_place.count == count) return in_place;
  views[0] = block_view(buffer, op.keys.format, op.keys.dim);
  views[1] = block_view(buffer + kMaxBlockKeys * kMaxHeadDim, op.values.format, op.values.dim);
  views[0].scales = reinterpret_cast<std::uint16_t*>(buffer + 2 * kMaxBlockKeys * kMaxHeadDim);
  views[1].scales = views[0].scales + kMaxBlockKeys;
  for (Index done = 0; done < count;) {
    const KeyBlock part = block_at(from + done, count - done);
    copy_entries(*part.keys, part.entry, part.count, views[0], done);
    copy_entries(*part.values, part.entry, part.count, views[1], done);
    done += part.count;
  }
  return {views, views + 1, 0, count, from};
}

// Copies `count` keys and values into `buffer`, and adds the rotated bias to each key.
KeyBlock AttentionTask::with_key_bias(Index from, Index count, float* buffer, KVTensor* views) const {
  const Index dim = op.keys.dim;
  const Index pairs = dim / 2;
  float* keys = buffer;
  float* values = keys + kMaxBlockKeys * dim;
  float* bias = values + kMaxBlockKeys * op.values.dim;
  float* cos_sin = bias + dim;
  for (Index done = 0; done < count;) {
    const KeyBlock part = block_at(from + done, count - done);
    read_entries(*part.keys, part.entry, part.count, keys + done * dim);
    read_entries(*part.values, part.entry, part.count, values + done * op.values.dim);
    done += part.count;
  }
  const auto rotate = [pairs](const float* x, const float* by, float* to) {
    for (Index i = 0; i < pairs; ++i) {
      const float a = x[i];
      const float b = x[pairs + i];
      const float cos = by[i];
      const float sin = by[pairs + i];
      to[i] = a * cos - b * sin;
      to[pairs + i] = b * cos + a * sin;
    }
  };
  const auto set_cos_sin = [&](Index position) {
    for (Index i = 0; i < pairs; ++i) {
      const float angle = float(position) * op.frequencies[i];
      cos_sin[i] = __builtin_cosf(angle);
      cos_sin[pairs + i] = __builtin_sinf(angle);
    }
  };
  // Rotating to the block's first position, and from there one position at a time, saves a cos and sin per
  // key.
  set_cos_sin(from);
  rotate(op.key_bias + kv_head * dim, cos_sin, bias);
  set_cos_sin(1);
  for (float* key = keys; key < keys + count * dim; key += dim) {
    for (Index i = 0; i < dim; ++i) key[i] += bias[i];
    rotate(bias, cos_sin, bias);
  }
  views[0] = float32_view(keys, dim);
  views[1] = float32_view(values, op.values.dim);
  return {views, views + 1, 0, count, from};
}

void AttentionTask::write_result(Index query, const float* values, Index stride, float max_score,
                                 float weight_sum) const {
  const Index dim = op.values.dim;
  const Index out_row = token(query) * op.queries.count + head(query);
  float* to = splits == 1 ? op.out + out_row * dim : partial_result(op, out_row, split, splits);
  if (op.sinks) weight_sum += exp(splat(op.sinks[head(query)] - max_score))[0];
  const float scale = splits == 1 ? 1.0f / weight_sum : 1.0f;
  for (Index i = 0; i < dim; ++i) to[i] = values[i * stride] * scale;
  if (splits > 1) {
    to[dim] = max_score;
    to[dim + 1] = weight_sum;
  }
}

template <>
void run(const Attention& op, const Launch& launch) {
  const Index tokens = launch.active_tokens(op.batch.tokens);
  const std::vector<AttentionTask> tasks = list_tasks(op, tokens);
  const Index splits = choose_splits(op, tasks, tokens, launch.pool.threads());
  const Index count = tasks.size() * splits;
  const auto task_at = [&](Index index) {
    AttentionTask task = tasks[index / splits];
    task.split = index % splits;
    task.splits = splits;
    return task;
  };
  launch.pool.parallel_for(count, [&](Index index, Worker worker) {
    const AttentionTask task = task_at(index);
    if (task.is_prefill) {
      attend_prefill(task, worker.scratch);
    } else {
      attend_decode(task, task_at(std::min(index + 1, count - 1)), worker.scratch);
    }
  });
  if (splits == 1) return;
  launch.pool.parallel_items(tokens * op.queries.count,
                             [&](Index query, Worker) { merge_splits(op, query, splits); });
}

}  // namespace lamina::LAMINA_ISA
