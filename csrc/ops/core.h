// The arguments of the ops that every model uses. Kernels check nothing: src/lamina/backends/cpu/kernels/ has
// checked every shape and index. Activations are float32, strides count elements, and an optional pointer is
// null when absent.
#pragma once

#include <cstddef>

#include "formats.h"
#include "range.h"

namespace lamina {

enum class Activation { identity, silu, gelu, gelu_tanh, quick_gelu, relu, relu2, sigmoid };

constexpr int kMaxHeadDim = 1024;

// What the header of a K block holds, in int8 and the grouped formats.
struct Scaling {
  ScaleFormat format;
  Index group_size;  // 16, 32, 64 or 128
  Index zero_bits;   // 4 or 8; or 0, and then fixed_zero is every group's zero point
  float fixed_zero;
  bool has_mins, has_global_scale;
  Index header_bytes, block_bytes;
};

// A weight matrix in the layout of kernels/panels.h or kernels/grouped.h.
struct PackedWeight {
  const std::byte* panels;  // [ceil(out_features / kPanelOutputs), panel_bytes]
  Format format;
  Index out_features, in_features, panel_bytes;
  const std::uint32_t* exceptions;  // in bfloat12
  Scaling scaling;
  // Optional, in the grouped formats, [matrices, in_features]: the input of x that each weight multiplies, or
  // -1 for none. x may then have fewer inputs than in_features.
  const std::int32_t* input_order;
  // Optional, [in_features rounded up to kBlockK]: powers of two, about the size of each input's weights.
  // Before both are rounded to int16, x is multiplied by them and the weights are divided.
  const float* input_factors;
};

// out = activation(x @ weight.T + bias) + residual. With several groups it is a grouped matmul: each group
// has its own rows of x, and an equal share of the panels.
struct Linear {
  const float* x;  // [tokens, groups, in_features]
  Index tokens, x_stride, groups, x_group_stride;
  // Optional, [groups + 1]. With it, x and out are 2-D, and group g has rows [offsets[g], offsets[g + 1]).
  const std::int32_t* offsets;
  PackedWeight weight;
  ComputeType compute_type;  // The preferred one; matmul_compute_type gives the one that is used.
  bool batch_invariant;      // Every row gets the bits that it would get alone.
  // Optional, [groups, width]; or when gated [groups, 2 * width]: the gate's, then the up's.
  const float* bias;
  Activation activation;
  bool gated;             // Each panel is half gate, half up, and out = activation(gate) * up.
  float limit;            // Unless 0, clamps gate to at most limit, and up to [-limit, limit].
  float up_offset;        // is added to up after that
  const float* residual;  // optional, shaped like out
  float* out;             // [tokens, groups, width]
  Index width;
  float* workspace;  // [rows of all groups, in_features rounded up to kBlockK]
};

// out = weight[ids] * scale + residual
struct Embedding {
  const std::int32_t* ids;
  Index tokens;
  PackedWeight weight;
  float scale;
  const float* residual;  // optional
  float* out;
};

// out = x[indices]
struct Select {
  const float* x;
  const std::int32_t* indices;
  Index tokens, width;
  float* out;
};

// out = normalize(x) * weight + bias + residual, over the last dimension.
struct Norm {
  const float* x;  // [tokens, heads, width]
  Index tokens, x_stride, heads, width;
  bool subtract_mean;  // LayerNorm does; RMSNorm does not.
  float eps;
  const float *weight, *bias, *residual;  // each optional
  Index weight_stride;                    // from one head's weight to the next; 0 where they share one
  float* out;
};

// out = scale * (cos, sin)(position * frequency)
struct RopeAngles {
  const std::int32_t* positions;
  const float* frequencies;  // [tokens, pairs]; with a stride of 0, all tokens share one row
  Index tokens, frequency_stride, pairs;
  float scale;
  bool inverse;  // Negates the angles, to undo a rotation.
  float* out;    // [tokens, 2, pairs]
};

// A strided view of queries, keys or values.
struct HeadsView {
  const float* data;  // [tokens, count, dim]
  Index count, dim, token_stride, head_stride;

  const float* at(Index token, Index head) const { return data + token * token_stride + head * head_stride; }
};

enum class Function {
  copy,
  scale,              // amount * x
  soft_cap,           // amount * tanh(x / amount)
  fake_quantize_fp8,  // to fp8 and back, with `amount` as the scale
  scale_by_position,  // x * (1 + amount * log(1 + floor((position + 1) / period)))
};

// out = function(x)
struct Pointwise {
  HeadsView x;
  Index tokens;
  Function function;
  float amount, period;
  const std::int32_t* positions;  // [tokens], for scale_by_position
  float* out;                     // [tokens, x.count, out_stride]
  Index out_stride;
};

// out = x * activation(gate) + residual
struct Gate {
  HeadsView x, gate;  // A gate whose dim is 1 holds for all of a head's channels.
  Index tokens;
  Activation activation;
  const float* residual;  // optional
  float* out;
};

constexpr int kNvfp4Block = 16;  // Inputs that share a scale in nvfp4.
constexpr int kInt4Group = 32;   // Inputs that share a scale and a zero point in int4.

// Quantizes a matrix into row-major codes and scales.
//
//   format      codes                            scales
//   int8, fp8   [rows, columns]                  float32 [rows, ceil(columns / 128)]
//   fp4         [rows, ceil(columns / 2)] bytes  e4m3 [rows, ceil(columns / 16)]
//   int4        [rows, ceil(columns / 2)] bytes  float16 [rows, ceil(columns / 32)], and as many zero points
//
// In 4 bits, element 2i is a byte's low nibble and element 2i + 1 its high one.
struct Quantize {
  const float* x;  // [rows, columns]
  Index rows, columns;
  Format format;
  // [rows], never zero. It is optional, and replaces the scales that the groups would get.
  // But nvfp4 requires it: there it is the per-tensor scale, by which x is divided first.
  const float* given_scales;
  std::byte *codes, *scales, *zeros;
  // What the search for each scale tries. In nvfp4 they are e4m3 codes, counted from the one nearest to
  // amax / 6. In int4 they are the numbers of steps that the group's range is divided into.
  const float* candidates;
  Index num_candidates;
};

// Writes rows of 32-bit words as the lines of panels, and leaves the room between K blocks' lines untouched.
struct PackLines {
  const std::byte* words;  // [panels * kPanelOutputs, lines], at any alignment
  Index panels, lines, row_bytes;
  std::uint32_t mask, distance;  // In each word, the bits under `mask` swap with those `distance` above them.
  std::byte* first_line;         // of the first panel
  Index panel_bytes, block_bytes, block_lines;
};

// Compresses panels of bfloat16 weights, as kernels/bfloat12.h describes.
struct CompressPanels {
  const std::uint16_t* bfloat16;  // [panels, inputs * kPanelOutputs]
  Index panels, inputs;           // a multiple of 4
  std::byte* bfloat12;            // The caller fills in where each panel's exceptions start.
  std::uint32_t* exceptions;      // [panels, inputs * kPanelOutputs + 1], of which each uses the first few
  std::int32_t* counts;           // [panels]: how many it uses
};

// How RoPE applies to a head.
struct Rotation {
  const float* cos_sin;  // optional, [tokens, 2, pairs]
  Index pairs, offset;   // Channels [offset, offset + 2 * pairs) rotate; the rest pass through.
  bool interleaved;      // A pair is (2i, 2i + 1), not (i, i + pairs).
};

// The keys or the values of one cache layer. An entry is one head's key or value at one position, and
// position p of a slot lives at offset p % capacity. Without a page table, each slot is one page: a ring
// buffer.
struct KVTensor {
  std::byte* data;        // [pages, heads, page_size, stride], of which the first `dim` channels are used
  std::uint16_t* scales;  // bfloat16 [pages, heads, page_size], in the 8-bit formats
  float static_scale;     // Unless 0, every entry is written with this scale.
  Format format;
  Index heads, capacity, dim, stride;
  const std::uint32_t* page_table;  // optional, [slots, pages_per_slot]
  Index pages, page_size, pages_per_slot;
  Index page_stride, head_stride;  // in entries

  Index entry(Index slot, Index head, Index offset) const {
    if (!page_table) return slot * page_stride + head * head_stride + offset;
    // The table is too large for Python to check at every step, so a wrong page is kept inside the buffer.
    const Index page = page_table[slot * pages_per_slot + offset / page_size];
    return (page < pages ? page : 0) * page_stride + head * head_stride + offset % page_size;
  }

  // How many entries are adjacent in memory, from this offset on.
  Index adjacent(Index offset) const {
    return page_table ? page_size - offset % page_size : capacity - offset;
  }
};

// Each token's cache slot and position. A sequence's tokens are adjacent, and at consecutive positions.
struct Batch {
  const std::int32_t *slots, *positions;  // each [tokens]
  Index tokens;
};

// Rotates the queries into `out`, and writes the rotated keys and the values to the cache. Each is optional.
struct RopeStore {
  HeadsView queries, keys, values;
  Rotation rotation;
  Batch batch;
  KVTensor key_cache, value_cache;
  bool is_staging;  // The caches are buffers for this batch alone: token t goes to offset t of slot 0.
  float* out;
};

// Causal attention over the cache.
struct Attention {
  HeadsView queries;
  Batch batch;
  KVTensor keys, values;
  // Optional: this batch's entries, when the cache holds only earlier ones.
  KVTensor staged_keys, staged_values;
  Index window;  // Unless 0, a query sees only this many positions (a sliding window).
  Index chunk;   // Unless 0, a query sees only its own chunk of this many positions (Llama 4).
  float scale;
  float softcap;              // 0 for none
  const float* alibi_slopes;  // optional, [heads]; the bias is added before the scale
  const float* sinks;         // optional, [heads]: one more score in each softmax, with no value
  // Optional (DeepSeek-V4): each entry is both key and value for `compress_ratio` tokens, and is visible from
  // the last of them on.
  KVTensor compressed;
  Index compress_ratio, top_k;
  // Optional, [tokens, top_k]: the only compressed entries that each token sees, padded with -1.
  const std::int32_t* indices;
  bool only_compressed;  // Queries see nothing else. DeepSeek-V3.2 gives its keys as `compressed`, with
                         // ratio 1.
  // Optional, [kv heads, dim]: the keys were cached without this bias, so it is rotated and added here.
  const float* key_bias;
  const float* frequencies;  // [dim / 2]: RoPE's, for key_bias
  // Optional, [num_wanted]: the only tokens whose output is needed. The others' may be left unwritten.
  const std::int32_t* wanted;
  Index num_wanted;
  ComputeType compute_type;  // the preferred one
  bool fast_exp;
  bool batch_invariant;  // Every token gets the bits that it would get alone, in a cache of any shape.
  float* out;            // [tokens, heads, values.dim]
  float* workspace;      // for the partial results when threads split the keys
  Index workspace_floats;
};

// Measures bandwidth: reads a buffer once, as `streams` interleaved sequential streams per thread.
struct ReadProbe {
  const float* data;
  Index floats, streams, prefetch_bytes;
  float* sums;  // [threads]
};

constexpr Index kProbeFlops = 2 * 24 * 16 * 512;

// Measures arithmetic: does rounds * kProbeFlops operations in registers, shared among the threads.
struct FlopProbe {
  Index rounds;
  ComputeType compute_type;  // int16 does twice as many operations, int8 4 times and AMX 16 times.
  float* sums;               // [threads]
};

// Measures what handing work to the threads costs: an empty loop that they all take part in.
struct BarrierProbe {};

}  // namespace lamina
