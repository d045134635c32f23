"""The cases of the conformance suite. Each runs an op on a `Target`, and holds it to a plain float64 oracle."""

import itertools
import math
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch
import transformers
from backends.target import WEIGHT_SCHEMES
from guarded import assert_close

from lamina import ops
from lamina.distributed.group import ProcessGroup
from lamina.distributed.shm import BYTES_PER_RANK, ShmAllReduce
from lamina.layers.rope import frequencies_by_length
from lamina.layers.rope_scaling import Frequencies
from lamina.ops import pointwise
from lamina.ops.kv_formats import KV_DTYPES, quantize_kv
from lamina.ops.moe import SCORING_FUNCTIONS
from lamina.quant import SCHEMES


@dataclass(frozen=True)
class Case:
    op: ops.Op
    name: str
    run: Callable


CASES = []


def case(op, **choices):
    """Registers a case for each combination of the choices. A dict of choices names them."""

    def register(function):
        named = [values if isinstance(values, dict) else {str(v): v for v in values} for values in choices.values()]
        for labels in itertools.product(*named):
            arguments = {key: values[label] for key, values, label in zip(choices, named, labels, strict=True)}
            CASES.append(Case(op, "-".join([function.__name__, *labels]), partial(function, **arguments)))
        return function

    return register


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)


# Pointwise functions, norms and copies

ACTIVATIONS = {
    "identity": lambda x: x,
    "silu": lambda x: x / (1 + (-x).exp()),
    "gelu": lambda x: x * (1 + torch.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "quick_gelu": lambda x: x / (1 + (-1.702 * x).exp()),
    "sigmoid": lambda x: 1 / (1 + (-x).exp()),
    "relu": lambda x: x.clamp(min=0),
    "relu2": lambda x: x.clamp(min=0) ** 2,
}


def apply_gating(gate_up, gating):
    limit = gating.limit or math.inf
    gate = gate_up[..., : gating.width].clamp(max=limit)
    up = gate_up[..., gating.width :].clamp(-limit, limit)
    return ACTIVATIONS[gating.activation](gate) * (up + gating.up_offset)


def normalize(x, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


@case(ops.activate, activation=pointwise.ACTIVATIONS.keys())
def activate(target, activation):
    x = 3 * torch.randn(5, 37)
    target.check(target.run(ops.activate, x, activation), ACTIVATIONS[activation](x.double()))


@case(ops.gated_activation, limit=[None, 0.7])
def gated_activation(target, limit):
    x = torch.randn(5, 2 * 19)
    gating = ops.Gating("gelu", 19, limit)
    target.check(target.run(ops.gated_activation, x, gating), apply_gating(x.double(), gating))


@case(ops.gate, shapes={"alike": ((5, 37), 37), "by token": ((5, 37), 1), "heads": ((2, 3, 10), 10)})
def gate(target, shapes):
    shape, gate_dim = shapes
    x, gates = torch.randn(*shape[:-1], shape[-1] + gate_dim).split([shape[-1], gate_dim], dim=-1)
    residual = torch.randn(shape) if gate_dim == 1 else None
    expected = x * gates.double().sigmoid() + (0 if residual is None else residual)
    target.check(target.run(ops.gate, x, gates, "sigmoid", residual), expected)


@case(ops.scale)
def scale(target):
    x = torch.randn(5, 37)
    target.check(target.run(ops.scale, x, 0.3), 0.3 * x.double())


@case(ops.norm)
def norm_with_a_weight_for_each_head(target):
    x = torch.randn(5, 3, 10)
    weight = torch.randn(3, 10)
    target.check(target.run(ops.norm, x, weight, None, 1e-2, False), normalize(x.double(), 1e-2) * weight)


@case(ops.route)
def route_with_a_scale_for_each_expert(target):
    logits = torch.randn(4, 7)
    scales = torch.rand(7)
    routing = ops.Routing(7, 2, expert_scales=target.to_device(scales))
    topk_ids, topk_weights = target.run(ops.route, logits, routing, None, None)
    topk_ids = topk_ids.cpu().long()
    assert_equal(topk_ids.sort().values, logits.topk(2).indices.sort().values)
    target.check(topk_weights, logits.double().gather(1, topk_ids).softmax(1) * scales[topk_ids])


@case(ops.add)
def add(target):
    x, residual = torch.randn(2, 5, 37)
    target.check(target.run(ops.add, x, residual), x.double() + residual)


@case(ops.soft_cap, shape={"logits": (5, 263), "heads": (1, 3, 37)})
def soft_cap(target, shape):
    x = 4 * torch.randn(shape)
    target.check(target.run(ops.soft_cap, x, 2.5), 2.5 * torch.tanh(x.double() / 2.5))


@case(ops.scale_by_position)
def scale_by_position(target):
    q = torch.randn(4, 3, 21)
    whole_periods = torch.tensor([0, 0, 1, 112]).double()
    expected = q * (1 + 0.1 * (1 + whole_periods).log())[:, None, None]
    target.check(target.run(ops.scale_by_position, q, int32([0, 6, 7, 900]), 0.1, 8), expected)


@case(ops.tap)
def tap(target):
    x = torch.randn(5, 37)
    seen = []
    assert_equal(target.run(ops.tap, x, seen.append), x)
    [observed] = seen
    assert_equal(observed, x)


@case(ops.norm, subtract_mean=[False, True], shape={"tokens": (5, 37), "heads": (2, 3, 10)}, affine=[False, True])
def norm(target, subtract_mean, shape, affine):
    x = torch.randn(shape) + 2
    expected = x.double()
    if subtract_mean:
        expected -= expected.mean(-1, keepdim=True)
    expected = normalize(expected, 1e-2)
    weight = None
    bias = None
    residual = None
    if affine:
        weight, bias = torch.randn(2, shape[-1])
        residual = torch.randn(shape)
        expected = expected * weight + bias + residual
    target.check(target.run(ops.norm, x, weight, bias, 1e-2, subtract_mean, residual), expected)


@case(ops.select, dtype=[torch.float32, torch.int32])
def select(target, dtype):
    x = (100 * torch.randn(7, 3, 5)).to(dtype)
    assert_equal(target.run(ops.select, x, int32([6, 0, 6])), torch.stack([x[6], x[0], x[6]]))


@case(ops.concat)
def concat(target):
    x = torch.randn(5, 3, 37)
    assert_equal(target.run(ops.concat, *x.split([1, 20, 16], dim=2)), x)


@case(ops.all_reduce)
def all_reduce(target):
    """Of one rank, through its shared memory. tests/distributed has several."""
    group = ProcessGroup()
    with tempfile.NamedTemporaryFile() as file:
        file.truncate(BYTES_PER_RANK)
        group.shm = ShmAllReduce(file.name, rank=0, timeout=5)
    x = torch.randn(5, 37)
    total = target.run(ops.all_reduce, x, group)
    os.close(group.shm.lock_file)
    assert_equal(total, x)


# Quantization


@case(ops.fake_quantize_fp8)
def fake_quantize_fp8(target):
    x = torch.randn(5, 37) * torch.logspace(-4, 3, 37)
    codes = (x.double() / 0.25).clamp(-448, 448)
    spacing = 2 ** (codes.abs().log2().floor().clamp(min=-6) - 3)  # 3 bits of mantissa, and subnormal below 2 ** -6
    target.check(target.run(ops.fake_quantize_fp8, x, 0.25), (codes / spacing).round() * spacing * 0.25, tolerance=0)


@case(ops.quantize, scheme_name=SCHEMES.keys(), columns=[1, 261])
def quantize(target, scheme_name, columns):
    scheme = target.backend.weight_scheme(scheme_name)
    x = torch.randn(7, columns) * torch.logspace(-1, 1, 7)[:, None]
    scale = None
    if scheme.global_scale_range:
        scale = torch.full((7, 1), x.abs().max().item() / scheme.global_scale_range)
    actual = target.run(ops.quantize, x, scheme, scale).map_rows(lambda part: part.cpu())
    expected = scheme.quantize(x, scale)
    assert (actual.scheme, actual.columns) == (scheme, columns)
    assert actual.components.keys() == expected.components.keys()
    # Two codes or two scales may tie to within rounding, so it is the errors that must be the same.
    errors = [(tensor.dequantize().double() - x).norm(dim=1) for tensor in (actual, expected)]
    assert ((errors[0] - errors[1]).abs() <= 1e-5 * x.norm(dim=1)).all(), errors


# Matmuls. 141 inputs are a whole group of 128 and a part of one, and 13 tokens are enough for the CPU's GEMM.


@case(ops.matmul, scheme_name=WEIGHT_SCHEMES, sizes={"smallest": (1, 1, 1), "odd": (13, 141, 37)})
def matmul(target, scheme_name, sizes):
    tokens, in_features, out_features = sizes
    weight, matrix = target.random_weight(scheme_name, out_features, in_features)
    x = torch.randn(tokens, in_features)
    target.check(target.run(ops.matmul, x, weight), x.double() @ matrix.T, target.tolerance(weight))


@case(ops.linear, scheme_name=WEIGHT_SCHEMES, activation=["identity"])
@case(ops.linear, scheme_name=["float32"], activation=[name for name in pointwise.ACTIVATIONS if name != "identity"])
def linear(target, scheme_name, activation):
    weight, matrix = target.random_weight(scheme_name, 37, 141)
    x = torch.randn(3, 141)
    bias = torch.randn(37)
    residual = torch.randn(3, 37)
    expected = ACTIVATIONS[activation](x.double() @ matrix.T + bias) + residual
    target.check(target.run(ops.linear, x, weight, bias, activation, residual), expected, target.tolerance(weight))


@case(ops.gated_linear, scheme_name=WEIGHT_SCHEMES, gating={"swiglu": ops.Gating("silu", 19)}, has_bias=[True])
@case(ops.gated_linear, scheme_name=["float32"], gating={"clamped": ops.Gating("gelu_tanh", 32, 0.7)}, has_bias=[False])
def gated_linear(target, scheme_name, gating, has_bias):
    weight, matrix = target.random_weight(scheme_name, 2 * gating.width, 141, gated=True)
    x = torch.randn(13, 141)
    gate_up = x.double() @ matrix.T
    bias = None
    if has_bias:
        bias = torch.randn(2 * gating.width)
        gate_up += bias
    y = target.run(ops.gated_linear, x, weight, bias, gating)
    target.check(y, apply_gating(gate_up, gating), target.tolerance(weight))


@case(ops.grouped_linear, scheme_name=WEIGHT_SCHEMES)
def grouped_linear(target, scheme_name):
    weight, matrices = target.random_weight(scheme_name, 37, 141, num_matrices=3)
    x = torch.randn(5, 3, 141)
    expected = torch.einsum("tmi,moi->tmo", x.double(), matrices.view(3, 37, 141))
    target.check(target.run(ops.grouped_linear, x, weight), expected, target.tolerance(weight))


@case(ops.embedding, scheme_name=WEIGHT_SCHEMES)
def embedding(target, scheme_name):
    table, matrix = target.random_weight(scheme_name, 77, 141)
    ids = int32([76, 0, 31, 32, 76])
    residual = torch.randn(5, 141)
    target.check(target.run(ops.embedding, ids, table, 1.5, residual), matrix[ids] * 1.5 + residual)


# MoE

SCORES = {
    "softmax": lambda logits: logits.exp() / logits.exp().sum(),
    "sigmoid": lambda logits: 1 / (1 + (-logits).exp()),
    "sqrtsoftplus": lambda logits: (1 + logits.exp()).log().sqrt(),
}


def best_experts(scores, routing):
    size = routing.num_experts // routing.num_groups
    groups = [range(start, start + size) for start in range(0, routing.num_experts, size)]
    groups.sort(key=lambda group: -sum(sorted(scores[expert] for expert in group)[-2:]))
    allowed = itertools.chain(*groups[: routing.top_groups])
    return sorted(allowed, key=lambda expert: -scores[expert])[: routing.top_k]


@case(ops.route, scoring_function=SCORING_FUNCTIONS.keys(), choice=["plain", "biased in groups", "fixed"])
def route(target, scoring_function, choice):
    routing = ops.Routing(15, 3, scoring_function, renormalize=choice != "plain", scale=2.5)
    logits = torch.randn(7, 15)
    bias = None
    fixed_ids = None
    if choice == "biased in groups":
        routing = replace(routing, num_groups=5, top_groups=2)
        bias = torch.randn(15) / 5
    elif choice == "fixed":
        fixed_ids = torch.rand(7, 15).argsort()[:, :3].int().contiguous()
    topk_ids, topk_weights = target.run(ops.route, logits, routing, bias, fixed_ids)
    assert topk_ids.dtype == torch.int32
    for token, ids in enumerate(topk_ids.tolist()):
        scores = SCORES[scoring_function](logits[token].double())
        if fixed_ids is None:
            biased = scores if bias is None else scores + bias
            assert sorted(ids) == sorted(best_experts(biased.tolist(), routing))
        else:
            assert ids == fixed_ids[token].tolist()
        weights = scores[ids] / scores[ids].sum() if routing.renormalize else scores[ids]
        target.check(topk_weights[token], 2.5 * weights)


@case(ops.experts, scheme_name=WEIGHT_SCHEMES, sizes={"odd": (9, 45, 19)}, variant=["plain"])
@case(ops.experts, scheme_name=["bfloat16"], sizes={"aligned": (1, 32, 16)}, variant=["plain", "weights on input"])
@case(ops.experts, scheme_name=["float32"], sizes={"odd": (9, 45, 19)}, variant=["weights on input", "sharded"])
@case(
    ops.experts, scheme_name=["int4"], sizes={"odd": (9, 45, 19), "long": (1, 32, 600)}, variant=["biased", "no gate"]
)
def experts(target, scheme_name, sizes, variant):
    if variant == "sharded" and target.static and target.backend.is_host:
        pytest.skip("compiled modes keep every expert on each rank")
    tokens, hidden, width = sizes
    local = range(1, 4) if variant == "sharded" else range(5)
    is_gated = variant != "no gate"
    outputs = 2 * width if is_gated else width
    gate_up, gate_up_matrices = target.random_weight(scheme_name, outputs, hidden, len(local), gated=is_gated)
    down, down_matrices = target.random_weight(scheme_name, hidden, width, len(local))
    gating = ops.Gating("silu", width, 1.5 if is_gated else None)
    moe = ops.Experts(gate_up, down, gating, local, variant == "weights on input")
    biases = [torch.zeros(len(local), size) for size in (outputs, hidden)]
    if variant == "biased":
        gate_up_bias, down_bias = (target.to_device(bias.normal_(0, 0.5)) for bias in biases)
        gating = ops.Gating("quick_gelu", width, 1.5, up_offset=1.0)
        moe = replace(moe, gating=gating, gate_up_bias=gate_up_bias, down_bias=down_bias)
    x = torch.randn(tokens, hidden)
    topk_ids = torch.rand(tokens, 5).argsort()[:, :2].int().contiguous()
    topk_weights = torch.rand(tokens, 2)
    residual = torch.randn(tokens, hidden) / 10
    expected = residual.double()
    for token in range(tokens):
        for expert, weight in zip(topk_ids[token].tolist(), topk_weights[token].tolist(), strict=True):
            if expert in local:
                index = expert - local.start
                on_input, on_output = (weight, 1) if moe.weights_on_input else (1, weight)
                projected = gate_up_matrices.chunk(len(local))[index] @ x[token].double() * on_input + biases[0][index]
                activated = apply_gating(projected, moe.gating) if is_gated else ACTIVATIONS["silu"](projected)
                y = down_matrices.chunk(len(local))[index] @ activated + biases[1][index]
                expected[token] += on_output * y
    target.check(target.run(ops.experts, x, topk_ids, topk_weights, moe, residual), expected, target.tolerance(down))


# RoPE


def rotate(x, angles, interleaved=False, offset=0):
    """Multiplies each pair of the channels of [tokens, heads, dim], as a complex number, by exp(i * angle)."""
    pairs = angles.shape[1]
    real = offset + torch.arange(pairs) * (2 if interleaved else 1)
    imaginary = real + (1 if interleaved else pairs)
    y = x.to(torch.float64, copy=True)
    rotated = torch.complex(y[..., real], y[..., imaginary]) * torch.exp(1j * angles.double())[:, None]
    y[..., real] = rotated.real
    y[..., imaginary] = rotated.imag
    return y


def rotation_by(target, angles, interleaved=False, offset=0):
    return ops.Rotation(target.to_device(torch.stack([angles.cos(), angles.sin()], dim=1)), interleaved, offset)


@case(ops.rope_angles, shape={"shared": (17,), "by token": (4, 17)}, inverse=[False, True])
def rope_angles(target, shape, inverse):
    positions = int32([0, 1, 77, 100_000])
    inv_freq = torch.rand(shape)
    angles = (positions[:, None] * inv_freq).double()  # Rounded to float32 first, as in training.
    if inverse:
        angles = -angles
    expected = 1.25 * torch.stack([angles.cos(), angles.sin()], dim=1)
    target.check(target.run(ops.rope_angles, positions, inv_freq, 1.25, inverse), expected)


@case(frequencies_by_length, kind=["table", "function"])
def rope_frequencies(target, kind):
    short, long = torch.rand(2, 5)
    long_on_device = target.to_device(long)
    if kind == "table":
        frequencies = Frequencies(target.to_device(short), 1.0, 16, long_on_device)
        expected = torch.stack([short, short, long, long])
    else:
        frequencies = Frequencies(target.to_device(short), 1.0, 16, lambda lengths: long_on_device / lengths)
        expected = torch.stack([short, short, long / 17, long / 900])
    target.check(target.run(frequencies_by_length, int32([1, 16, 17, 900]), frequencies), expected.double())


@case(ops.rope, interleaved=[False, True], layout={"whole": (10, 5, 0), "partial": (37, 7, 20)})
def rope(target, interleaved, layout):
    dim, pairs, offset = layout
    x = torch.randn(4, 3, dim)
    angles = 7 * torch.rand(4, pairs)
    y = target.run(ops.rope, x, rotation_by(target, angles, interleaved, offset))
    target.check(y, rotate(x, angles, interleaved, offset))


# The KV cache

NUM_SLOTS = 4
SPANS = {2: range(70, 71), 0: range(5), 3: range(61, 67)}  # A decode, a prompt, and a later chunk. Slot 1 is idle.
DECODE_SPANS = {3: range(130, 131), 0: range(1)}
TOKENS = [(slot, position) for slot, span in SPANS.items() for position in span]
# Half the spacing of a format's values, relative to the amax. In 8 bits, the scale is rounded too.
KV_TOLERANCES = {"float32": 1e-5, "bfloat16": 2**-8, "float16": 2**-11, "fp8": 2**-4, "int8": 2**-7}


def make_cache(target, entries, kv_dtype):
    """A `KVTensor` that holds [slots, heads, capacity, dim]. NaN stands for what has never been written."""
    codes, scales = quantize_kv(entries, KV_DTYPES[kv_dtype])
    return ops.KVTensor(target.to_device(codes.clone()), None if scales is None else target.to_device(scales))


def make_paged_cache(target, entries, kv_dtype):
    """The same in shuffled pages, of a size that no block of keys has."""
    size = 7
    entries = torch.nn.functional.pad(entries, (0, 0, 0, -entries.shape[2] % size), value=torch.nan)
    pages = entries.unflatten(2, (-1, size)).transpose(1, 2).flatten(0, 1)
    order = torch.randperm(len(pages), generator=torch.Generator().manual_seed(0))
    stored = make_cache(target, pages[order], kv_dtype)
    page_table = target.to_device(order.argsort().view(len(entries), -1).int())
    return ops.PagedKVTensor(stored.data, stored.scales, page_table=page_table)


STORAGES = {"slots": make_cache, "pages": make_paged_cache}


def contents(cache):
    """[slots, heads, capacity, dim] in float64, on the host."""
    values = cache.data.cpu().double()
    if cache.scales is not None:
        values = values * cache.scales.cpu().double()
    if isinstance(cache, ops.PagedKVTensor):
        return values[cache.page_table.cpu()].transpose(1, 2).flatten(2, 3)
    return values


def random_ring(lengths, heads, capacity, dim):
    """Entries for `make_cache`, of slots that have reached these lengths."""
    entries = torch.full((NUM_SLOTS, heads, capacity, dim), torch.nan)
    for slot, length in lengths.items():
        entries[slot, :, :length].normal_()
    return entries


def check_writes(cache, before, written, kv_dtype):
    """`written` maps (slot, offset) to [heads, dim]. Everything else must be as it was before."""
    after = contents(cache)
    for (slot, offset), entry in written.items():
        assert_close(after[slot, :, offset], entry.double(), KV_TOLERANCES[kv_dtype])
        after[slot, :, offset] = before[slot, :, offset]
    assert_equal(after, before)


@case(ops.rope_store, kv_dtype=KV_DTYPES.keys(), layout=["keys and values"], make=STORAGES)
@case(ops.rope_store, kv_dtype=["float16", "int8"], layout=["values in keys"], make=STORAGES)
def rope_store(target, kv_dtype, layout, make):
    """Into pages, or into a ring of 9, around which slot 3's tokens wrap."""
    capacity = 9 if make is make_cache else 71
    q = torch.randn(len(TOKENS), 6, 22)
    k = torch.randn(len(TOKENS), 2, 22)
    v = torch.randn(len(TOKENS), 2, 13)
    angles = 7 * torch.rand(len(TOKENS), 7)
    keys, values = (make(target, torch.randn(NUM_SLOTS, 2, capacity, dim), kv_dtype) for dim in (22, 13))
    writes = [(keys, contents(keys), rotate(k, angles, offset=8))]
    if layout == "values in keys":
        kv = ops.KV.from_keys(keys, 13)
        v = None
    else:
        kv = ops.KV(keys, values)
        writes.append((values, contents(values), v))
    rotated = target.run(ops.rope_store, q, k, v, rotation_by(target, angles, offset=8), kv, target.batch(SPANS))
    target.check(rotated, rotate(q, angles, offset=8))
    places = [(slot, position % capacity) for slot, position in TOKENS]
    for cache, before, entries in writes:
        check_writes(cache, before, dict(zip(places, entries, strict=True)), kv_dtype)


@case(ops.norm_rope_store, weighted=[False, True])
def norm_rope_store(target, weighted):
    q = 3 * torch.randn(len(TOKENS), 6, 22)
    k, v = torch.randn(2, len(TOKENS), 2, 22) / 3
    angles = 7 * torch.rand(len(TOKENS), 11)
    q_weight, k_weight = torch.randn(2, 22) if weighted else torch.ones(2, 22)
    norms = ops.HeadNorms(*(target.to_device(weight) if weighted else None for weight in (q_weight, k_weight)), 1e-2)
    kv = ops.KV(*(make_paged_cache(target, torch.randn(NUM_SLOTS, 2, 71, 22), "float32") for _ in range(2)))
    writes = [
        (kv.keys, contents(kv.keys), rotate(normalize(k.double(), 1e-2) * k_weight, angles)),
        (kv.values, contents(kv.values), v),
    ]
    rotated = target.run(ops.norm_rope_store, q, k, v, rotation_by(target, angles), kv, target.batch(SPANS), norms)
    target.check(rotated, rotate(normalize(q.double(), 1e-2) * q_weight, angles))
    for cache, before, entries in writes:
        check_writes(cache, before, dict(zip(TOKENS, entries, strict=True)), "float32")


@case(ops.rope_store, kv_dtype=["fp8", "int8"])
def rope_store_with_a_static_scale(target, kv_dtype):
    keys = replace(make_cache(target, torch.randn(NUM_SLOTS, 1, 3, 5), kv_dtype), static_scale=0.5)
    k = torch.tensor([[[1.5, -3, 0, 7, 1000]]])
    target.run(ops.rope_store, k, k, None, None, ops.KV.from_keys(keys, 5), target.batch({1: range(2, 3)}))
    largest = {"fp8": 448, "int8": 127}[kv_dtype] * 0.5
    assert contents(keys)[1, 0, 2].tolist() == [1.5, -3, 0, 7, largest]


def attend(q, keys, values, scale, softcap=None, score_bias=0, sinks=None):
    """One token's [heads, dim] over the keys and values that it sees, [kv heads, count, dim]."""
    keys, values = (x.repeat_interleave(len(q) // len(x), dim=0) for x in (keys, values))
    scores = (torch.einsum("hd,hkd->hk", q.double(), keys) + score_bias) * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    total = scores.exp().sum(1)
    if sinks is not None:
        total += sinks.double().exp()
    return torch.einsum("hk,hkd->hd", scores.exp(), values) / total[:, None]


def visible_positions(position, window):
    positions = torch.arange(position + 1)
    if window.sliding:
        return positions[-window.sliding :]
    if window.chunk:
        return positions[positions // window.chunk == position // window.chunk]
    return positions


FULL = ops.AttentionWindow()
WINDOWS = {"sliding": ops.AttentionWindow(sliding=9), "chunked": ops.AttentionWindow(chunk=16)}


@case(ops.attention, kv_dtype=KV_DTYPES.keys(), spans={"mixed": SPANS, "decode": DECODE_SPANS}, make=STORAGES)
@case(ops.attention, kv_dtype=["float32", "fp8"], window=WINDOWS)
@case(ops.attention, kv_dtype=["bfloat16", "int8"], feature=["mla"], make=STORAGES)
@case(ops.attention, kv_dtype=["float32"], feature=["softcap", "alibi", "sinks", "key bias"], make=STORAGES)
def attention(target, kv_dtype, spans=SPANS, window=FULL, feature=None, make=make_cache, **options):
    lengths = {slot: span.stop for slot, span in spans.items()}
    capacity = max(lengths.values())
    if window.max_keys:  # The smallest ring that the batch's own entries fit in.
        capacity = window.max_keys + max(map(len, spans.values())) - 1
    kv_heads = 1 if feature == "mla" else 2
    keys, values = (make(target, random_ring(lengths, kv_heads, capacity, dim), kv_dtype) for dim in (22, 13))
    kv = ops.KV.from_keys(keys, 13) if feature == "mla" else ops.KV(keys, values)
    slopes = torch.linspace(0.01, 0.4, 6)
    sinks = torch.randn(6) + 2
    key_bias = torch.randn(kv_heads, 22)
    inv_freq = torch.rand(11)
    features = {
        "softcap": {"softcap": 1.5},
        "alibi": {"alibi_slopes": target.to_device(slopes)},
        "sinks": {"sinks": target.to_device(sinks)},
        "key bias": {"key_bias": ops.KeyBias(target.to_device(key_bias), target.to_device(inv_freq))},
    }
    scoring = ops.Scoring(0.2, **features.get(feature, {}))

    tokens = [(slot, position) for slot, span in spans.items() for position in span]
    q = torch.randn(len(tokens), 6, 22)
    stored_keys = contents(kv.keys)
    stored_values = contents(kv.values)
    expected = []
    for query, (slot, position) in zip(q, tokens, strict=True):
        seen = visible_positions(position, window)
        k = stored_keys[slot][:, seen % capacity]
        v = stored_values[slot][:, seen % capacity]
        if feature == "key bias":
            k += rotate(key_bias.expand(len(seen), -1, -1), seen[:, None] * inv_freq).transpose(0, 1)
        alibi = slopes.bfloat16()[:, None] * seen.bfloat16() if feature == "alibi" else 0
        expected.append(attend(query, k, v, 0.2, scoring.softcap, alibi, sinks if feature == "sinks" else None))
    out = target.run(ops.attention, q, kv, window, scoring, target.batch(spans, **options))
    target.check(out, torch.stack(expected), target.tolerance())


@case(ops.staging, kv_dtype=["float32", "int8"])
def staging(target, kv_dtype):
    """A batch that is longer than the ring attends to its own entries in a staging buffer, and spares the ring."""
    if target.static:
        pytest.skip("a batch that would evict its own keys never runs with static shapes")
    window = ops.AttentionWindow(sliding=4)
    lengths = {slot: span.start for slot, span in SPANS.items()}
    kv = ops.KV(*(make_cache(target, random_ring(lengths, 2, 4, dim), kv_dtype) for dim in (22, 13)))
    rings = [contents(kv.keys), contents(kv.values)]
    q = torch.randn(len(TOKENS), 6, 22)
    k = torch.randn(len(TOKENS), 2, 22)
    v = torch.randn(len(TOKENS), 2, 13)
    batch = target.batch(SPANS)
    staged = target.run(ops.staging, kv, len(TOKENS))
    target.run(ops.rope_store, q, k, v, None, staged, batch)
    out = target.run(ops.attention, q, kv, window, ops.Scoring(0.2), batch, staged)

    new_entries = [contents(part)[0].transpose(0, 1) for part in (staged.keys, staged.values)]
    for ring, cache, stored, given in zip(rings, (kv.keys, kv.values), new_entries, (k, v), strict=True):
        assert_equal(contents(cache), ring)
        assert_close(stored, given.double(), KV_TOLERANCES[kv_dtype])
    expected = []
    for token, (slot, position) in enumerate(TOKENS):  # One token at a time, the ring is enough.
        for ring, stored in zip(rings, new_entries, strict=True):
            ring[slot, :, position % 4] = stored[token]
        offsets = visible_positions(position, window) % 4
        expected.append(attend(q[token], *(ring[slot][:, offsets] for ring in rings), 0.2))
    target.check(out, torch.stack(expected), target.tolerance())


# DeepSeek-V4's compressed attention and hyper-connections

RATIO = 4
ENTRY_DIM = 22


def compressed_cache(target, kv_dtype, lengths, overlap=False):
    """With the entries that slots of these lengths have finished, and one spare."""
    finished = {slot: length // RATIO for slot, length in lengths.items()}
    capacity = max(span.stop for span in SPANS.values()) // RATIO + 1
    entries = make_cache(target, random_ring(finished, 1, capacity, ENTRY_DIM), kv_dtype)
    windows = 2 if overlap else 1
    pending_capacity = windows * RATIO + max(map(len, SPANS.values()))
    pending = torch.full((NUM_SLOTS, pending_capacity, 2 * windows * ENTRY_DIM), torch.nan)
    return ops.CompressedKV(RATIO, overlap, entries, target.to_device(pending))


@case(ops.compress, kv_dtype=["float32", "fp8"], overlap=[False, True])
def compress(target, kv_dtype, overlap):
    kv = compressed_cache(target, kv_dtype, {slot: span.start for slot, span in SPANS.items()}, overlap)
    _, capacity, width = kv.pending.shape
    history = {slot: torch.randn(span.stop, width) for slot, span in SPANS.items()}

    def pending_ring(lengths):
        ring = torch.full((NUM_SLOTS, capacity, width), torch.nan)
        for slot, length in lengths.items():
            for position in range(max(0, length - capacity), length):
                ring[slot, position % capacity] = history[slot][position]
        return ring

    kv.pending.copy_(pending_ring({slot: span.start for slot, span in SPANS.items()}))
    position_bias = torch.randn(RATIO, width // 2)
    norm_weight = torch.randn(ENTRY_DIM)
    inv_freq = torch.rand(3)

    def entry(slot, index):
        # An entry's own tokens give their last channels. With overlap, the previous entry's give their first ones.
        sources = [(index, slice(-ENTRY_DIM, None))]
        if overlap and index > 0:
            sources.append((index - 1, slice(ENTRY_DIM)))
        values = []
        gates = []
        for source, channels in sources:
            source_values, source_gates = history[slot][source * RATIO :][:RATIO].double().chunk(2, dim=1)
            values.append(source_values[:, channels])
            gates.append((source_gates + position_bias)[:, channels])
        pooled = normalize((torch.cat(values) * torch.cat(gates).softmax(0)).sum(0), 1e-2) * norm_weight
        return rotate(pooled[None, None], index * RATIO * inv_freq[None], interleaved=True, offset=ENTRY_DIM - 6)[0]

    before = contents(kv.entries)
    weights = ops.CompressorWeights(
        target.to_device(position_bias), target.to_device(norm_weight), 1e-2, target.to_device(inv_freq), 1.0
    )
    x = torch.stack([history[slot][position] for slot, position in TOKENS])
    target.run(ops.compress, x, weights, kv, target.batch(SPANS))
    finished = [(slot, position // RATIO) for slot, position in TOKENS if (position + 1) % RATIO == 0]
    before[:, :, -1] = contents(kv.entries)[:, :, -1]  # Anything may be written to the spare entry.
    check_writes(kv.entries, before, {place: entry(*place) for place in finished}, kv_dtype)
    assert_equal(kv.pending, pending_ring({slot: span.stop for slot, span in SPANS.items()}))


@case(ops.indexer_topk, kv_dtype=["float32", "int8"], top_k=[3, 40])
def indexer_topk(target, kv_dtype, top_k):
    kv = compressed_cache(target, kv_dtype, {slot: span.stop for slot, span in SPANS.items()})
    q = torch.randn(len(TOKENS), 5, ENTRY_DIM)
    head_weights = torch.randn(len(TOKENS), 5)
    indices = target.run(ops.indexer_topk, q, head_weights, kv.entries, RATIO, top_k, target.batch(SPANS))
    assert indices.dtype == torch.int32
    entries = contents(kv.entries)[:, 0]
    for token, (picked, (slot, position)) in enumerate(zip(indices.tolist(), TOKENS, strict=True)):
        finished = entries[slot, : (position + 1) // RATIO]
        scores = head_weights[token].double() @ (q[token].double() @ finished.T).clamp(min=0)
        best = scores.argsort(descending=True, stable=True)[:top_k].tolist()
        assert sorted(index for index in picked if index != -1) == sorted(best)


@case(ops.sparse_attention, kv_dtype=["float32", "int8"], heads=[3, 40])
def sparse_attention(target, kv_dtype, heads):
    """Over pages, as is the indexer's choice for it."""
    top_k = 20
    lengths = {slot: span.stop for slot, span in SPANS.items()}
    keys = make_paged_cache(target, random_ring(lengths, 1, max(lengths.values()), ENTRY_DIM), kv_dtype)
    q = torch.randn(len(TOKENS), heads, ENTRY_DIM)
    head_weights = torch.randn(len(TOKENS), heads)
    batch = target.batch(SPANS)
    indices = target.run(ops.indexer_topk, q, head_weights, keys, 1, top_k, batch)
    expected = []
    for token, (picked, (slot, position)) in enumerate(zip(indices.tolist(), TOKENS, strict=True)):
        entries = contents(keys)[slot, :, : position + 1]
        picked = picked[: position + 1]
        scores = head_weights[token].double() @ (q[token].double() @ entries[0].T).clamp(min=0)
        torch.testing.assert_close(scores[picked].sum(), scores.topk(len(picked)).values.sum(), rtol=0, atol=0.2)
        expected.append(attend(q[token], entries[:, picked], entries[:, picked, :16], 0.2))
    actual = target.run(ops.sparse_attention, q, ops.KV.from_keys(keys, 16), indices, 0.2, batch)
    target.check(actual, torch.stack(expected), target.tolerance())


@case(ops.attention, kv_dtype=["float32", "fp8"], seen=["every entry", "top-k"])
def compressed_attention(target, kv_dtype, seen):
    lengths = {slot: span.stop for slot, span in SPANS.items()}
    window = ops.AttentionWindow(sliding=7)
    kv = ops.KV.from_keys(make_cache(target, random_ring(lengths, 1, 12, ENTRY_DIM), kv_dtype), ENTRY_DIM)
    compressed = compressed_cache(target, kv_dtype, lengths)
    picks = [torch.randperm((position + 1) // RATIO).tolist() for _, position in TOKENS]
    indices = None
    if seen == "top-k":
        picks = [picked[:3] for picked in picks]
        indices = target.to_device(int32([picked + [-1] * (3 - len(picked)) for picked in picks]))
    q = torch.randn(len(TOKENS), 5, ENTRY_DIM)
    sinks = torch.randn(5)
    ring = contents(kv.keys)
    entries = contents(compressed.entries)
    expected = []
    for query, picked, (slot, position) in zip(q, picks, TOKENS, strict=True):
        keys = torch.cat([ring[slot][:, visible_positions(position, window) % 12], entries[slot][:, picked]], dim=1)
        expected.append(attend(query, keys, keys, 0.2, sinks=sinks))
    scoring = ops.Scoring(0.2, sinks=target.to_device(sinks))
    view = ops.CompressedView(compressed, indices)
    out = target.run(ops.attention, q, kv, window, scoring, target.batch(SPANS), None, view)
    target.check(out, torch.stack(expected), target.tolerance())


@case(ops.hyper_connection_weights, num_scales=[1, 3])
def hyper_connection_weights(target, num_scales):
    streams = 3
    eps = 1e-3
    sizes = [streams, streams, streams**2][:num_scales]
    logits = torch.randn(5, sum(sizes))
    bias = torch.randn(sum(sizes))
    scales = torch.rand(num_scales) + 0.5
    parts = (logits.double() * scales.repeat_interleave(torch.tensor(sizes)) + bias).split(sizes, dim=1)
    expected = [parts[0].sigmoid().view(5, 1, streams) + eps]
    if num_scales == 3:
        comb = parts[2].view(5, streams, streams).softmax(2) + eps
        for dim in (1, 2, 1, 2, 1):  # the rest of three Sinkhorn iterations
            comb = comb / (comb.sum(dim, keepdim=True) + eps)
        expected += [2 * parts[1].sigmoid().view(5, streams, 1), comb.mT]
    results = target.run(ops.hyper_connection_weights, logits, bias, scales, streams, 3, eps)
    for actual, oracle in zip(results, expected, strict=True):
        target.check(actual, oracle)


@case(ops.mix_streams, streams={"read": (1, 3), "write": (3, 1), "mix": (3, 3)})
def mix_streams(target, streams):
    outputs, inputs = streams
    weights = torch.randn(5, outputs, inputs)
    x = torch.randn(5, inputs, 37)
    residual = torch.randn(5, outputs, 37)
    target.check(target.run(ops.mix_streams, weights, x, residual), weights.double() @ x.double() + residual)


# Sampling

FILTERS = {
    "none": ops.TokenFilter(),
    "temperature": ops.TokenFilter(temperature=0.3),
    "top-k": ops.TokenFilter(top_k=7),
    "top-k over the vocabulary": ops.TokenFilter(top_k=5000),
    "top-p": ops.TokenFilter(top_p=0.8),
    "min-p": ops.TokenFilter(min_p=0.1),
    "all": ops.TokenFilter(temperature=1.7, top_k=50, top_p=0.9, min_p=0.2),
    "min_tokens over top-k": ops.TokenFilter(top_k=1, min_tokens=4),
    "min_tokens over top-p": ops.TokenFilter(top_p=0.01, min_tokens=4),
    "min_tokens over min-p": ops.TokenFilter(min_p=0.99, min_tokens=4),
}


def random_scores():
    scores = 2 * torch.randn(3, 1031)
    scores[1, ::2] = -torch.inf  # as a logits processor leaves them
    return scores


def probabilities_by_transformers(scores, token_filter):
    keep = {"min_tokens_to_keep": token_filter.min_tokens}
    warpers = transformers.LogitsProcessorList([transformers.TemperatureLogitsWarper(token_filter.temperature)])
    if token_filter.top_k:
        warpers.append(transformers.TopKLogitsWarper(token_filter.top_k, **keep))
    if token_filter.top_p < 1:
        warpers.append(transformers.TopPLogitsWarper(token_filter.top_p, **keep))
    if token_filter.min_p:
        warpers.append(transformers.MinPLogitsWarper(token_filter.min_p, **keep))
    return warpers(None, scores.double()).softmax(1)


@case(ops.mask_scores)
def mask_scores(target):
    """The mask is in whole words, and a forbidden token stays so whatever its score."""
    scores = torch.randn(77)
    scores[:4] = torch.tensor([torch.nan, torch.inf, torch.inf, -torch.inf])
    is_allowed = torch.rand(96) < 0.5
    is_allowed[:4] = torch.tensor([False, False, True, True])
    allowed = (is_allowed.view(-1, 8) * 2 ** torch.arange(8)).sum(1).to(torch.uint8)
    assert_equal(target.run(ops.mask_scores, scores, allowed), torch.where(is_allowed[:77], scores, -torch.inf))


@case(ops.sampling_weights, token_filter=FILTERS)
def sampling_weights(target, token_filter):
    scores = random_scores()
    expected = probabilities_by_transformers(scores, token_filter)
    weights = target.run(ops.sampling_weights, scores, token_filter)
    target.check(weights, expected / expected.amax(1, keepdim=True))
    assert_equal(weights > 0, expected > 0)


@case(ops.sample, token_filter={name: FILTERS[name] for name in ("none", "top-p", "all", "min_tokens over top-k")})
def sample(target, token_filter):
    """A draw picks its token by the cumulative probabilities, in order of id."""
    scores = random_scores()
    probabilities = probabilities_by_transformers(scores, token_filter)
    rows = []
    draws = []
    expected = []
    for row, row_probabilities in zip(scores, probabilities, strict=True):
        middles = row_probabilities.cumsum(0) - row_probabilities / 2
        first_kept = int(row_probabilities.nonzero()[0])
        picks = [(token, middles[token].item()) for token in row_probabilities.topk(4).indices.tolist()]
        for token, draw in [*picks, (first_kept, 0.0)]:
            rows.append(target.to_device(row))
            draws.append(ops.Draw(token_filter, draw))
            expected.append([token, row.max().item()])
    assert target.run(ops.sample, rows, draws).tolist() == expected


@case(ops.sample)
def argmax(target):
    scores = random_scores()
    scores[2, [700, 5]] = 99  # Of a tie, the lower id wins.
    expected = [[row.index(max(row)), max(row)] for row in scores.tolist()]
    assert target.run(ops.sample, list(target.to_device(scores)), [None] * 3).tolist() == expected


@case(ops.sample)
def each_row_has_its_own_filter(target):
    scores = 2 * torch.randn(len(FILTERS) + 1, 1031)
    draws = [*(ops.Draw(token_filter, torch.rand(()).item()) for token_filter in FILTERS.values()), None]
    expected = []
    for row, draw in zip(scores, draws, strict=True):
        sums = probabilities_by_transformers(row[None], draw.token_filter).cumsum(1) if draw else None
        expected.append(int((sums <= draw.number).sum() if draw else row.argmax()))
    assert target.run(ops.sample, list(target.to_device(scores)), draws)[:, 0].tolist() == expected


@case(ops.sample, draw={"argmax": None, "drawn": ops.Draw(FILTERS["all"], 0.5)})
def sample_reports_scores_that_are_not_finite(target, draw):
    scores = torch.tensor([[0, torch.nan, 1], [0, torch.inf, 1], [-torch.inf] * 3])
    chosen = target.run(ops.sample, list(target.to_device(scores)), [draw] * 3).tolist()
    assert all(0 <= token < 3 for token, _ in chosen)
    assert_equal(torch.tensor([best for _, best in chosen]), torch.tensor([torch.nan, torch.inf, -torch.inf]))
