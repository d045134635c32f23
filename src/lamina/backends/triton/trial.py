"""Holds every Triton kernel to the PyTorch references on small inputs, before a process trusts them with a model."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lamina import ops
from lamina.backends.base import Backend
from lamina.cache import AttentionSpec, CacheShape, CompressedSpec, KVCache, LayerSpec, RecurrentSpec
from lamina.checkpoint.random_codes import draw_codes
from lamina.ops.batch import SequenceSpan
from lamina.ops.op import dispatching_to
from lamina.ops.weight import WeightSpec
from lamina.quant import SCHEMES, Scheme, Unquantized
from lamina.quant.fp8 import FP8
from lamina.quant.grouped import MXFP4

DTYPE = torch.bfloat16
TOLERANCE = 0.04  # of a result's largest value. Rounding to bfloat16 gives under 0.01, and a fault about 1.
FP8_TOLERANCE = 0.1  # where activations, or keys that differ in their last bit, are rounded to fp8
WIDE = 512  # enough for a sum to be split
NARROW = 64
PROMPT = 80  # tokens, which cross a page

Steps = Callable[[], list[Tensor]]  # It calls ops, and returns what is to be compared.


class Part(NamedTuple):
    name: str
    steps: Steps
    tolerance: float = TOLERANCE


def find_disagreement(backend: Backend) -> str | None:
    """Names the first part whose results differ."""
    backend = backend.clone(weight_dtype=DTYPE, strict=True)
    with backend.device_context(), torch.no_grad(), dispatching_to(None):
        for name, steps, tolerance in Trial(backend).parts():
            with backend.dispatcher().running():
                results = steps()
            for actual, expected in zip(results, steps(), strict=True):  # Without a dispatcher, ops are references.
                if not (actual.float() - expected).abs().max() <= tolerance * expected.abs().max():
                    return name
    return None


class Trial:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._generator = torch.Generator().manual_seed(0)

    def parts(self) -> Iterator[Part]:
        for scheme in (Unquantized(dtype=DTYPE), SCHEMES["int8"], SCHEMES["int4"], SCHEMES["nvfp4"]):
            yield Part(f"a product in {scheme.name}", self._products(scheme))
        yield Part("a product in fp8", self._products(self._backend.weight_scheme("fp8")), FP8_TOLERANCE)
        x = self._random(2, WIDE)
        yield Part("a gated activation", lambda: [ops.gated_activation(x, ops.Gating("silu", WIDE // 2))])
        yield Part("a mixture of experts", self._mixture())
        yield Part("attention", self._attention(torch.float16))
        yield Part("attention over an fp8 cache", self._attention(FP8), FP8_TOLERANCE)
        yield Part("compressed attention", self._compressed_attention())
        yield Part("a recurrent layer", self._recurrent_layer())
        yield Part("hyper-connections", self._hyper_connections())
        yield Part("sampling", self._sampling(), tolerance=1e-4)

    def _random(self, *shape: int) -> Tensor:
        """float32 that bfloat16 holds exactly."""
        return torch.randn(shape, generator=self._generator).to(DTYPE).float().to(self._backend.device)

    def _weight(self, spec: WeightSpec) -> ops.PackedWeight:
        scheme = spec.scheme
        std = spec.in_features**-0.5
        if scheme.codes_per_element > 1:
            codes = draw_codes(scheme, spec.num_rows, spec.in_features, std, self._generator)
        else:
            codes = scheme.quantize(torch.randn(spec.num_rows, spec.in_features, generator=self._generator) * std)
        weight = self._backend.create_weight(spec)
        weight.load(self._backend.allocate_weights(weight.nbytes), codes.slice_rows)
        return weight

    def _batch(self, positions: range) -> ops.ForwardBatch:
        numbers = torch.arange(positions.start, positions.stop, dtype=torch.int32, device=self._backend.device)
        span = SequenceSpan(0, slice(0, len(positions)), positions)
        return ops.ForwardBatch(numbers, numbers * 0, numbers, numbers + 1, len(positions), host_spans=(span,))

    def _cache(self, spec: LayerSpec, dtype: torch.dtype) -> Any:
        layout = replace(self._backend.cache_layout([spec], [dtype]), offloader=None)
        return KVCache.unshared(layout, CacheShape(1, PROMPT + 1)).layers[0]

    def _products(self, scheme: Scheme) -> Steps:
        weight = self._weight(WeightSpec(scheme, NARROW, WIDE))
        x = self._random(PROMPT, WIDE)
        residual = self._random(PROMPT, NARROW)
        ids = self._batch(range(4)).token_ids

        def steps() -> list[Tensor]:
            results = [ops.embedding(ids, weight)] if isinstance(scheme, Unquantized) else []
            for tokens in (1, 4, PROMPT):  # Each takes another path.
                y = ops.linear(x[:tokens], weight, residual=residual[:tokens])
                results += [y, ops.norm(y, None, None, 1e-6, False)]
            return results

        return steps

    def _mixture(self) -> Steps:
        gate_up = self._weight(WeightSpec(MXFP4, 2 * NARROW, NARROW, num_matrices=4, gated=True))
        down = self._weight(WeightSpec(MXFP4, NARROW, NARROW, num_matrices=4))
        moe = ops.Experts(gate_up, down, ops.Gating("silu", NARROW), range(4))
        x = self._random(3, NARROW)
        logits = self._random(3, 4)
        return lambda: [ops.experts(x, *ops.route(logits, ops.Routing(4, 2), None, None), moe)]

    def _attention(self, kv_dtype: torch.dtype) -> Steps:
        q, k, v = self._random(PROMPT + 1, 6, NARROW).split([4, 1, 1], dim=1)
        inv_freq = self._random(NARROW // 2)

        def steps() -> list[Tensor]:
            cache = self._cache(AttentionSpec(1, NARROW, NARROW), kv_dtype)
            results = []
            for positions in (range(PROMPT), range(PROMPT, PROMPT + 1)):
                batch = self._batch(positions)
                own = slice(positions.start, positions.stop)
                rotation = ops.Rotation(ops.rope_angles(batch.positions, inv_freq, 1.0))
                rotated = ops.rope_store(q[own], k[own], v[own], rotation, cache.kv, batch)
                results.append(ops.attention(rotated, cache.kv, cache.window, ops.Scoring(NARROW**-0.5), batch))
            return results

        return steps

    def _compressed_attention(self) -> Steps:
        tokens = 12
        sliding = AttentionSpec(1, NARROW, NARROW, ops.AttentionWindow(sliding=PROMPT), values_in_keys=True)
        weights = ops.CompressorWeights(self._random(4, 2 * NARROW), self._random(NARROW), 1e-6, self._random(8), 1.0)
        x = self._random(tokens, 4 * NARROW)
        q = self._random(tokens, 4, NARROW)
        head_weights = self._random(tokens, 4).abs()

        def steps() -> list[Tensor]:
            cache = self._cache(CompressedSpec(sliding, 4, NARROW, top_k=2), torch.float16)
            batch = self._batch(range(tokens))
            ops.compress(x, weights, cache.compressed, batch)
            view = ops.CompressedView(
                cache.compressed, ops.indexer_topk(q, head_weights, cache.compressed.entries, 4, 2, batch)
            )
            ops.rope_store(q, q[:, :1], None, None, cache.sliding.kv, batch)
            return [ops.attention(q, cache.sliding.kv, sliding.window, ops.Scoring(1 / NARROW), batch, None, view)]

        return steps

    def _recurrent_layer(self) -> Steps:
        tokens = 20
        x = self._random(tokens, 3 * NARROW)
        time_steps, betas = self._random(tokens, 2).split(1, dim=1)
        conv = ops.ConvWeights(self._random(4, 3 * NARROW), None, "silu")
        recurrence = ops.Recurrence(self._random(1).abs(), self._random(1))

        def steps() -> list[Tensor]:
            cache = self._cache(RecurrentSpec(4, 3 * NARROW, (1, NARROW, NARROW)), torch.float32)
            results = []
            for positions in (range(tokens - 1), range(tokens - 1, tokens)):
                batch = self._batch(positions)
                own = slice(positions.start, positions.stop)
                q, k, v = ops.causal_conv(x[own], conv, cache.history, batch).view(-1, 3, NARROW).split(1, dim=1)
                y = ops.linear_attention(q, k, v, time_steps[own], betas[own], recurrence, cache.states, batch)
                results.append(ops.gate(y, v, "sigmoid"))
            return results

        return steps

    def _hyper_connections(self) -> Steps:
        arguments = self._random(2, 24), self._random(24), self._random(3), 4, 3, 1e-6
        x = self._random(2, 4, WIDE)
        return lambda: [ops.mix_streams(ops.hyper_connection_weights(*arguments)[2], x)]

    def _sampling(self) -> Steps:
        scores = self._random(3, WIDE)
        draws = [None, ops.Draw(ops.TokenFilter(top_k=5), 0.5), ops.Draw(ops.TokenFilter(top_p=0.1), 0.5)]
        return lambda: list(ops.sample(list(ops.soft_cap(scores, 30.0)), draws).flatten())
