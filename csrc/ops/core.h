// The arguments of the ops that every model uses. Python has checked every shape and index (src/lamina/ops).
// Activations are float32, strides count elements, and an optional pointer is null when absent.
#pragma once

#include <cstddef>

#include "worker.h"

namespace lamina {

// rough_fp8 is a quicker way to read fp8 weights, which products take unless their Dot is float32.
enum class Format { float32, bfloat16, float16, int8, fp8, rough_fp8, nvfp4 };
enum class Activation { identity, silu, gelu, gelu_tanh, relu, relu2 };
enum class Dot { float32, int16, amx };  // How a product multiplies; see kernels/matmul*.cpp.

constexpr int kPanel = 32;   // Output columns in a panel of packed weights.
constexpr int kChunk = 128;  // Inputs that a tile multiplies before it stores its sums.
constexpr int kNarrowRows =
    12;  // Up to this many rows, rounding weights to integers costs more than it saves.
constexpr int kFewestTiledRows = 16;  // What AMX cannot take multiplies as Dot::int16 would.
constexpr int kNvfp4Block = 16;
constexpr int kMaxHeadDim = 1024;

struct Matrix {
  const std::byte* panels;  // [ceil(outputs / kPanel), panel_bytes]; see kernels/panels.h
  Format format;
  Index outputs, inputs, panel_bytes;
};

// out = activation(x @ weight.T + bias) + residual, for each of some groups. Each has an equal part of the
// panels.
struct Linear {
  const float* x;  // [tokens, groups, inputs]
  Index tokens, x_stride, groups, x_group_stride;
  const std::int32_t* offsets;  // optional, [groups + 1]: x and out are flat, and a group has these rows
  Matrix weight;
  Dot dot;
  bool as_narrow;     // However many rows there are, they round as a few would.
  const float* bias;  // optional, in whole panels
  Activation activation;
  bool gated;             // A panel is half gate, half up: out = activation(gate) * up.
  float limit;            // Unless 0, gate is capped at this, and up on both sides.
  const float* residual;  // optional, like out
  float* out;             // [tokens, groups, width]
  Index width;
  float* workspace;  // [rows of all groups, inputs rounded up to kChunk]
};

// out = weight[ids] * scale + residual
struct Embedding {
  const std::int32_t* ids;
  Index tokens;
  Matrix weight;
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

// out = normalised(x) * weight + bias + residual, over the last dimension.
struct Norm {
  const float* x;  // [tokens, groups, width]
  Index tokens, x_stride, groups, width;
  bool centred;  // LayerNorm subtracts the mean; RMSNorm does not.
  float eps;
  const float *weight, *bias, *residual;  // each optional
  float* out;
};

// out = scale * (cos, sin)(position * frequency)
struct Angles {
  const std::int32_t* positions;
  const float* frequencies;  // [tokens, pairs]; a stride of 0 shares one row
  Index tokens, frequency_stride, pairs;
  float scale;
  bool backwards;
  float* out;  // [tokens, 2, pairs]
};

struct Heads {
  const float* data;  // [tokens, count, dim]
  Index count, dim, token_stride, head_stride;

  const float* at(Index token, Index head) const { return data + token * token_stride + head * head_stride; }
};

enum class Function {
  copy,
  soft_cap,          // amount * tanh(x / amount)
  round_to_fp8,      // with `amount` as the scale
  grow_by_position,  // x * (1 + amount * log(1 + floor((position + 1) / period)))
};

struct Pointwise {
  Heads x;
  Index tokens;
  Function function;
  float amount, period;
  const std::int32_t* positions;
  float* out;  // [tokens, x.count, out_stride]
  Index out_stride;
};

// Fills `out`, whose outputs are whole panels.
struct Quantise {
  const float* x;       // [outputs, inputs]
  const float* scales;  // [outputs, chunks]; optional in 8 bits. For nvfp4, that of each row's tensor.
  Matrix out;
  int first_shift, last_shift;  // nvfp4 tries these scale codes, counted from the one nearest to peak / 6.
};

struct Rotation {
  const float* angles;  // optional, [tokens, 2, pairs]
  Index pairs, offset;  // Channels [offset, offset + 2 * pairs) turn; the rest pass through.
  bool interleaved;     // A pair is (2i, 2i + 1), not (i, i + pairs).
};

// Keys or values of one cache layer. Position p lives in slot p % slots.
struct Store {
  std::byte* data;        // [rows, heads, slots, stride], of which the first `dim` channels count
  std::uint16_t* scales;  // bfloat16 [rows, heads, slots], in the 8-bit formats
  float fixed_scale;      // Unless 0, what every entry is written with.
  Format format;
  Index heads, slots, dim, stride;

  Index entry(Index row, Index head, Index slot) const { return (row * heads + head) * slots + slot; }
};

// Where a step's tokens belong. A row's tokens are adjacent, at consecutive positions.
struct Placement {
  const std::int32_t *rows, *positions;
  Index tokens;
};

// Rotates queries into `out`, and rotates keys into the cache beside their values. Each part is optional.
struct RopeStore {
  Heads queries, keys, values;
  Rotation rotation;
  Placement placement;
  Store key_store, value_store;
  bool staged;  // The stores hold this step alone: token t goes to slot t of row 0.
  float* out;
};

struct Attention {
  Heads queries;
  Placement placement;
  Store keys, values;
  Store staged_keys, staged_values;  // optional: this step's entries, when the cache holds only the past
  Index window, chunk;               // Each limits how far back a query sees, unless 0.
  float scale, softcap;              // A softcap of 0 is none.
  const float* slopes;               // optional, [heads]: ALiBi, added before the scale
  const float* sinks;                // optional, [heads]: one more score each, with no value
  Store pooled;  // optional: entries that stand for `rate` tokens each, and are seen once those have passed
  Index rate, top_k;
  const std::int32_t* picks;  // optional, [tokens, top_k]: the only pooled entries seen; -1 is none
  const float* key_bias;      // optional, [kv heads, dim]: left out of the stored keys, and rotated like them
  const float* frequencies;   // [dim / 2], for key_bias
  bool fast_exp;
  float* out;  // [tokens, heads, values.dim]
  float* workspace;
  Index workspace_floats;
};

// Reads a buffer once, as `streams` interleaved sequences per thread.
struct ReadProbe {
  const float* data;
  Index floats, streams, prefetch_bytes;
  float* sums;  // [threads]
};

// Does `rounds` * kProbeFlops floating-point operations in registers, shared among the threads.
constexpr Index kProbeFlops = 2 * 24 * 16 * 512;
struct FlopProbe {
  Index rounds;
  Dot dot;      // In int16 it does twice the operations, and on AMX 16 times.
  float* sums;  // [threads]
};

}  // namespace lamina
