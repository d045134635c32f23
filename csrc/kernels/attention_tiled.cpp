// Prefill attention. Queries lie across the lanes, so both products broadcast cache entries as they are
// stored, and the softmax never adds across a vector.
#include "attention.h"

namespace lamina::LAMINA_LEVEL {
namespace {

constexpr int kKeys = 48, kVectors = kQuerySlice / kLanes, kTileRows = kAccumulators / kVectors;
static_assert((2 * kQueryBlock + kKeys) * kMaxHeadDim + kKeys * kQueryBlock + kSpareFloats <= kScratchFloats);

// out[row] = keep * out[row] + sum over i of a[row * row_step + i * inner_step] * b[i]; b and out are slices
// wide.
template <int Rows>
void tile(const float* a, Index row_step, Index inner_step, const float* b, Index inner, const Vec* keep,
          float* out) {
  Vec acc[Rows][kVectors] = {};
#pragma GCC unroll 4
  for (Index i = 0; i < inner; ++i, a += inner_step, b += kQuerySlice) {
#pragma GCC unroll 12
    for (int r = 0; r < Rows; ++r) {
      for (int v = 0; v < kVectors; ++v) acc[r][v] += a[r * row_step] * load(b + v * kLanes);
    }
  }
  unrolled<Rows * kVectors>([&](int i) __attribute__((always_inline)) {
    const Vec sum = acc[i / kVectors][i % kVectors];
    store(out + i * kLanes, keep ? keep[i % kVectors] * load(out + i * kLanes) + sum : sum);
  });
}

LAMINA_INLINE void product(const float* a, Index rows, Index row_step, Index inner_step, const float* b,
                           Index inner, const Vec* keep, float* out) {
  for (Index row = 0; row < rows; row += kTileRows) {
    with_constant<kTileRows>(rows - row, [&](auto count) {
      tile<count>(a + row * row_step, row_step, inner_step, b, inner, keep, out + row * kQuerySlice);
    });
  }
}

// kQuerySlice queries, one to a lane. Lanes past the last query repeat it.
struct Slice {
  float *queries, *out, *scores;         // [key dim], [value dim] and [kKeys], each times kQuerySlice
  Ints first[kVectors], last[kVectors];  // The positions that each query sees.
  Vec slopes[kVectors], peak[kVectors], total[kVectors], decay[kVectors];

  void start(const AttentionTask& task, Index first_query) {
    const Attention& op = task.op;
    for (int lane = 0; lane < kQuerySlice; ++lane) {
      const Index query = std::min(first_query + lane, task.queries.end - 1), head = task.head(query);
      const float* q = op.queries.at(task.token(query), head);
      for (Index i = 0; i < op.keys.dim; ++i) queries[i * kQuerySlice + lane] = q[i] * op.scale;
      first[lane / kLanes][lane % kLanes] = task.first_visible(query);
      last[lane / kLanes][lane % kLanes] = task.position(query);
      slopes[lane / kLanes][lane % kLanes] = op.slopes ? op.slopes[head] : 0;
    }
    for (int v = 0; v < kVectors; ++v) peak[v] = splat(kNoScore), total[v] = Vec{};
    std::fill_n(out, op.values.dim * kQuerySlice, 0.0f);
  }

  // How many keys of a block matter to some query here, counting from the block's start.
  Index needed(Index position, Index count) const {
    if (position == kAlwaysSeen) return count;
    if (position + count <= first[0][0]) return 0;
    return std::clamp<Index>(last[kVectors - 1][kLanes - 1] + 1 - position, 0, count);
  }

  // Turns scores into weights in place; `decay` is what the earlier blocks' results must be multiplied by.
  void soften(const Attention& op, int position, int count) {
    const bool all_seen = position == kAlwaysSeen ||
                          (position >= first[kVectors - 1][kLanes - 1] && position + count - 1 <= last[0][0]);
    const bool plain = all_seen && !op.slopes && !op.softcap;
    for (int v = 0; v < kVectors; ++v) {
      float* column = scores + v * kLanes;
      Vec new_peak = peak[v], weights{};
      for (int key = 0; key < count; ++key) {
        Vec s = load(column + key * kQuerySlice);
        if (!plain) {
          s = adjust_scores(op, s, slopes[v], splat(position + key));
          if (!all_seen)
            s = first[v] > position + key ? splat(kMasked) : last[v] < position + key ? splat(kMasked) : s;
          store(column + key * kQuerySlice, s);
        }
        new_peak = max(s, new_peak);
      }
      for (int key = 0; key < count; ++key) {
        const Vec weight = softmax_exp(op, load(column + key * kQuerySlice) - new_peak);
        store(column + key * kQuerySlice, weight);
        weights += weight;
      }
      decay[v] = exp(peak[v] - new_peak);
      total[v] = total[v] * decay[v] + weights;
      peak[v] = new_peak;
    }
  }
};

}  // namespace

void attend_tiled(const AttentionTask& task, float* scratch) {
  const Attention& op = task.op;
  const Index key_dim = op.keys.dim, value_dim = op.values.dim,
              count = ceil_div(task.queries.size(), kQuerySlice);
  Slice slices[kQueryBlock / kQuerySlice];
  for (Index s = 0; s < count; ++s, scratch += (key_dim + value_dim + kKeys) * kQuerySlice) {
    slices[s].queries = scratch;
    slices[s].out = scratch + key_dim * kQuerySlice;
    slices[s].scores = scratch + (key_dim + value_dim) * kQuerySlice;
    slices[s].start(task, task.queries.begin + s * kQuerySlice);
  }
  float* widened = scratch;  // [kKeys, dim]: a block's keys, then its values

  task.each_block(kKeys, widened + kKeys * kMaxHeadDim, [&](const KeyBlock& block) {
    const Index position = block.position;
    read_entries(*block.keys, block.entry, block.count, widened);
    for (Slice* slice = slices; slice < slices + count; ++slice) {
      if (const Index keys = slice->needed(position, block.count)) {
        product(widened, keys, key_dim, 1, slice->queries, key_dim, nullptr, slice->scores);
        slice->soften(op, position, keys);
      }
    }
    read_entries(*block.values, block.entry, block.count, widened);
    for (Slice* slice = slices; slice < slices + count; ++slice) {
      if (const Index keys = slice->needed(position, block.count)) {
        product(widened, value_dim, 1, value_dim, slice->scores, keys, slice->decay, slice->out);
      }
    }
  });
  for (Index i = 0; i < task.queries.size(); ++i) {
    const Slice& slice = slices[i / kQuerySlice];
    const Index lane = i % kQuerySlice, v = lane / kLanes;
    task.emit(task.queries.begin + i, slice.out + lane, kQuerySlice, slice.peak[v][lane % kLanes],
              slice.total[v][lane % kLanes]);
  }
}

}  // namespace lamina::LAMINA_LEVEL
