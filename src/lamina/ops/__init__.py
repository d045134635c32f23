"""The vocabulary that models are written in: each op's signature and PyTorch reference. Kernels are in `backends`."""

from lamina.ops.attention import KeyBias, Scoring, attention, sparse_attention
from lamina.ops.batch import AttentionOptions, ForwardBatch
from lamina.ops.collective import all_reduce
from lamina.ops.compression import CompressedKV, CompressedView, CompressorWeights, compress, indexer_topk
from lamina.ops.hyper_connections import hyper_connection_weights, mix_streams
from lamina.ops.indexing import concat, embedding, select
from lamina.ops.kv import KV, AttentionWindow, KVTensor, PagedKVTensor, staging
from lamina.ops.linear import gated_linear, grouped_linear, linear, matmul
from lamina.ops.moe import Experts, Routing, experts, route
from lamina.ops.norm import norm
from lamina.ops.op import Op
from lamina.ops.pointwise import Gating, activate, add, gate, gated_activation, scale, scale_by_position, soft_cap, tap
from lamina.ops.quantization import fake_quantize_fp8, quantize
from lamina.ops.recurrent import ConvWeights, Recurrence, causal_conv, linear_attention
from lamina.ops.rope import HeadNorms, Rotation, norm_rope_store, rope, rope_angles, rope_store
from lamina.ops.sampling import Draw, TokenFilter, mask_scores, sample, sampling_weights
from lamina.ops.weight import PackedWeight
