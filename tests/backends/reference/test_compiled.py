"""Decode steps with static shapes, and their compiled form."""

import importlib.util

import pytest
import torch
from families import DISTINCT, TINY, write_family
from support import EXACT, H100, QUICK, assert_matches, cache_tensors, core_of, random_prompts, relative_error
from torch._subclasses import FakeTensorMode

import lamina
from lamina.backends.cuda.backend import CudaBackend
from lamina.backends.reference import compiler
from lamina.backends.reference.backend import ReferenceBackend
from lamina.cache import CacheShape, KVCache
from lamina.ops import AttentionOptions
from lamina.runner import GraphKey, InputBuffers
from lamina.runner.graphs import stages_by_layer

SHORT_RATES = {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 6}}


@pytest.fixture
def uncompiled(monkeypatch):
    """The traced graphs run as they are."""
    monkeypatch.setattr(compiler, "_graph_compiler", lambda mode: lambda graph, inputs: graph)


@pytest.mark.parametrize("model_type", DISTINCT)
@pytest.mark.parametrize("formats", [{}, {"quant": "nvfp4", "kv_dtype": "fp8"}], ids=["plain", "quantized"])
@pytest.mark.parametrize("backend", [ReferenceBackend(), CudaBackend(gpu=H100)], ids=["reference", "cuda"])
def test_a_step_runs_on_fake_tensors(tmp_path, model_type, formats, backend):
    """They have no values, so a host read or a shape that depends on data fails."""
    write_family(tmp_path, model_type)
    loaded = core_of(lamina.load(tmp_path, mode="eager", **formats)).loaded
    with FakeTensorMode(allow_non_fake_inputs=True), backend.dispatcher(static=True).running():
        buffers, x = InputBuffers(GraphKey(4, 2, 4, AttentionOptions(), max_seq_len=32)), None
        layers = KVCache.unshared(loaded.cache_layout, CacheShape(2, 40, 1)).layers
        for stage in stages_by_layer(loaded.model, buffers, layers):
            x = stage(x)
    assert x.shape == (4, 263)


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("model_type", TINY)
def test_padded_steps_match_transformers(tmp_path, model_type):
    oracle = write_family(
        tmp_path, model_type, **{"deepseek_v4": SHORT_RATES, "falcon": {"alibi": True}}.get(model_type, {})
    )
    engine = lamina.load(tmp_path, mode="inductor", max_batch_size=4, max_cache_len=48, **EXACT)
    for tensor in cache_tensors(engine):
        tensor.fill_(torch.nan)
    assert_matches(engine, oracle, random_prompts(1, 6, 21), max_new_tokens=14)
    assert_matches(engine, oracle, [prompt * 4 for prompt in random_prompts(2, 3)], prompt_lookup_num_tokens=3)


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("model_type", DISTINCT)
def test_the_graphs_for_thunder_match_transformers(tmp_path, model_type):
    oracle = write_family(tmp_path, model_type, **{"deepseek_v4": SHORT_RATES}.get(model_type, {}))
    assert_matches(lamina.load(tmp_path, mode="thunderjit", **EXACT), oracle, random_prompts(1, 6, 21))


@pytest.mark.usefixtures("uncompiled")
def test_one_graph_for_each_bucket_and_one_program_for_layers_alike(llama):
    engine = lamina.load(llama.folder, mode="inductor", max_batch_size=4, max_cache_len=32, **EXACT)
    for lengths in [(7, 2, 3), (5, 5, 5, 5), (8, 1, 1)]:
        assert_matches(
            engine, llama.model, random_prompts(*lengths), bucket_size=8, bucket_internal=True, max_new_tokens=12
        )
    assert (engine.stats.graphs_recorded, core_of(engine).loaded.backend.compiler.graphs_compiled) == (3, 2 + 3)


@pytest.mark.parametrize(
    ("model_type", "kv_dtype"),
    [("llama", "float32"), ("mistral", "float32"), ("qwen3_moe", "float32"), ("llama", "fp8")],
)
def test_inductor_matches_eager(tmp_path, model_type, kv_dtype):
    write_family(tmp_path, model_type)
    eager, inductor = (
        lamina.load(tmp_path, mode=mode, kv_dtype=kv_dtype).generate(
            random_prompts(3, 11), max_new_tokens=12, output_logits=True
        )
        for mode in ("eager", "inductor")
    )
    assert max(relative_error(a.logits, b.logits) for a, b in zip(inductor, eager, strict=True)) < 2e-4


@pytest.mark.usefixtures("uncompiled")
def test_compile_time_is_reported_apart(cli):
    write_family("m", "mixtral")
    metrics = cli("bench", "m", *QUICK, "--torch_compile", saved=True)["cells"][0]["metrics"]
    assert metrics["graphs_compiled"] == 3
    assert 0 < metrics["compile_time_ms"] < metrics["warmup_time_ms"]


@pytest.mark.skipif(bool(importlib.util.find_spec("thunder")), reason="lightning-thunder is installed")
@pytest.mark.parametrize("mode", ["thunder", "thunderjit"])
def test_thunder_says_why_it_cannot_run(llama, mode):
    with pytest.raises(lamina.LaminaError, match="No module named 'thunder'"):
        lamina.load(llama.folder, mode=mode)
