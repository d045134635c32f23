"""Models on device="cuda", against transformers and against the CPU."""

import pytest
import torch
from families import DENSE, DISTINCT, TINY, write_family
from support import (
    EXACT,
    H100,
    ODD_SIZES,
    assert_matches,
    cache_tensors,
    core_of,
    oracle_logits,
    random_prompts,
    relative_error,
    write_checkpoint,
)

import lamina
from lamina.backends.cuda.backend import CudaBackend
from lamina.backends.reference import compiler
from lamina.backends.reference.backend import ReferenceBackend
from lamina.bench.describe import describe_model
from lamina.runner import ModelRunner
from lamina.utils import host

VARIED = {
    "deepseek_v4": {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 6}},
    "falcon": {"alibi": True},
}
LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
ALIGNED_EXPERTS = {"hidden_size": 48, "moe_intermediate_size": 24}


def on_gpu(folder, **settings):
    return lamina.load(folder, device="cuda", **settings)


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("model_type", DISTINCT)
def test_every_family_matches_transformers(tmp_path, model_type):
    oracle = write_family(tmp_path, model_type, **VARIED.get(model_type, {}))
    engine, prompts = on_gpu(tmp_path, max_batch_size=4, max_cache_len=40, **EXACT), random_prompts(1, 6, 21)
    for tensor in cache_tensors(engine):
        tensor.fill_(torch.nan)
    assert_matches(engine, oracle, prompts, max_new_tokens=6, prefill_chunk_size=11)
    assert engine.stats.graphs_recorded == 2  # The long prompt starts a step later, and takes its last one alone.
    assert relative_error(engine.logits(prompts[1]), oracle_logits(oracle, prompts[1])) < 2e-4


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("mode", ["graph", "eager"])
def test_scaled_rope_follows_the_length(tmp_path, mode):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    write_checkpoint(tmp_path, **ODD_SIZES, rope_parameters=rope, max_position_embeddings=8)
    ours, expected = (
        engine.generate(random_prompts(6), max_new_tokens=6, output_logits=True)[0].logits
        for engine in (on_gpu(tmp_path, mode=mode, **EXACT), lamina.load(tmp_path, **EXACT))
    )
    assert relative_error(ours, expected) < 2e-4


def assert_like_the_cpu(folder, tolerance, **settings):
    """On the tokens that the GPU chose."""
    prompts, cpu = random_prompts(3, 7), lamina.load(folder, **settings | {"mode": "eager"})
    engine = on_gpu(folder, **settings)
    for prompt, done in zip(prompts, engine.generate(prompts, max_new_tokens=5, output_logits=True), strict=True):
        assert relative_error(done.logits, cpu.logits(prompt + done.token_ids[:-1])[len(prompt) - 1 :]) < tolerance


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("model_type", ["qwen3", "deepseek_v3"])
@pytest.mark.parametrize("quant", ["int8", "nvfp4"])
def test_quantized_weights_are_the_cpus(tmp_path, model_type, quant):
    write_family(tmp_path, model_type)
    assert_like_the_cpu(tmp_path, 2e-4, quant=quant, **EXACT)


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"dtype": "float16"}, 5e-3),
        ({"dtype": "bfloat16"}, 4e-2),
        ({"dtype": "float16", "kv_dtype": "int8"}, 3e-2),
        ({"dtype": "float16", "kv_dtype": "fp8"}, 0.1),
        ({"dtype": "bfloat16", "quant": "fp8"}, 0.25),
    ],
    ids=str,
)
def test_low_precision_stays_near(llama, settings, tolerance):
    assert_like_the_cpu(llama.folder, tolerance, **settings)


@pytest.mark.parametrize(
    ("stand_in", "fp8", "grouped"),
    [({"capability": (8, 0)}, False, False), ({"capability": (8, 9)}, True, False), ({}, True, True)],
    indirect=["stand_in"],
)
def test_matmuls_follow_the_gpus_abilities(tmp_path, stand_in, fp8, grouped):
    write_family(tmp_path, "qwen3_moe", **ALIGNED_EXPERTS)
    on_gpu(tmp_path, dtype="bfloat16").generate([[1, 2]], max_new_tokens=2)
    engine = on_gpu(tmp_path, dtype="bfloat16", quant="fp8")
    engine.generate([[1, 2]], max_new_tokens=2)
    assert (stand_in.calls["_scaled_mm"] > 0, stand_in.calls["_grouped_mm"] > 0) == (fp8, grouped)
    assert describe_model(core_of(engine).loaded)["quantised_activations"] == fp8


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "seed": 1, "top_k": 0, "top_p": 0.8, "temperature": 0.7},
        {"do_sample": True, "seed": 2, "top_k": 9, "min_p": 0.2, "repetition_penalty": 1.4},
        {"bad_words_ids": [[token] for token in range(0, 263, 2)], "eos_token_id": [1, 3, 5], "min_new_tokens": 4},
        {"num_beams": 3},
        {"prompt_lookup_num_tokens": 3, "bad_words_ids": [[token] for token in range(3, 263)]},
        {"static_shapes": False},
        {"bucket_size": 4, "use_flash_attention": False, "use_fused_rope": False},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_give_the_cpus_tokens(mistral, options):
    prompts = random_prompts(2, 11, vocab=3)
    ours, expected = (
        engine.generate(prompts, max_new_tokens=8, **options)
        for engine in (on_gpu(mistral.folder, **EXACT), lamina.load(mistral.folder, **EXACT))
    )
    assert ours == expected


@pytest.mark.usefixtures("gpu")
def test_a_draft_model_runs_on_the_gpu_too(llama, mistral):
    engine = on_gpu(llama.folder, **EXACT)
    assert_matches(engine, llama.model, random_prompts(4), assistant_model=mistral.folder, max_new_tokens=5)
    assert core_of(engine).assistant.loop.manager.layout.device.type == "cuda"


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("gpt2", TINY["gpt2"]),
        ("gemma2", TINY["gemma2"]),
        ("olmoe", DENSE | {"head_dim": 8, "num_experts": 4, "num_experts_per_tok": 2}),
        (
            "phi3",
            DENSE
            | {
                "head_dim": 8,
                "max_position_embeddings": 64,
                "original_max_position_embeddings": 8,
                "rope_parameters": LONGROPE,
            },
        ),
        ("lfm2", DENSE | {"head_dim": 8, "layer_types": ["conv", "full_attention"]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_transformers_definitions_run_on_the_gpu(tmp_path, caplog, model_type, fields):
    oracle = write_checkpoint(tmp_path, model_type, **fields)
    engine = on_gpu(tmp_path, model_impl="transformers", **EXACT)
    assert "cannot use Lamina's cache" not in caplog.text
    assert_matches(engine, oracle, random_prompts(2, 11), max_new_tokens=4, prefill_chunk_size=5)
    assert core_of(engine).loaded.weight_store.memory.is_cuda


@pytest.mark.usefixtures("gpu")
def test_transformers_definitions_take_quantized_weights(llama):
    assert_like_the_cpu(llama.folder, 4e-2, model_impl="transformers", dtype="bfloat16", quant="int4")


@pytest.mark.parametrize("model_type", DISTINCT)
def test_no_step_waits_for_the_gpu(tmp_path, monkeypatch, stand_in, model_type):
    write_family(tmp_path, model_type, **VARIED.get(model_type, {}))
    run, stalls = ModelRunner.run, []

    def counted(*args):
        before, logits = stand_in.stalls, run(*args)
        stalls.append(stand_in.stalls - before)
        return logits

    monkeypatch.setattr(ModelRunner, "run", counted)
    engine = on_gpu(tmp_path, dtype="bfloat16", quant="nvfp4", kv_dtype="int8")
    before = stand_in.stalls
    engine.generate(random_prompts(13), max_new_tokens=3)
    assert stalls == [0, 0, 0]
    assert stand_in.stalls - before == 3  # one read of the chosen tokens for each


def test_buckets_share_graphs_and_one_pool(llama, stand_in):
    engine = on_gpu(llama.folder, max_batch_size=4, max_cache_len=16, **EXACT)
    how = {"bucket_size": 8, "bucket_internal": True, "max_new_tokens": 4}
    for lengths in [(7, 2, 3), (6, 6, 6, 6), (1,), (3,)]:
        assert_matches(engine, llama.model, random_prompts(*lengths), **how)
    assert engine.stats.graphs_recorded == 3
    assert len({graph().pool() for graph in stand_in.graphs}) == 1
    for _ in range(2):  # The second call finds that the pool has ended.
        assert_matches(engine, llama.model, random_prompts(2), clear_graphs_cache=True, **how)


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("model_type", ["gemma2", "deepseek_v3", "llama4_text"])
def test_an_offloaded_cache_gives_the_same(tmp_path, model_type):
    oracle = write_family(tmp_path, model_type, **{"deepseek_v3": {"num_hidden_layers": 3}}.get(model_type, {}))
    engine = on_gpu(tmp_path, offload_cache=True, **EXACT)
    assert_matches(engine, oracle, random_prompts(2, 11), max_new_tokens=3, bucket_size=4)
    assert_matches(engine, oracle, random_prompts(9), max_new_tokens=3, num_beams=2)
    assert all(tensor.is_cpu for tensor in cache_tensors(engine))


@pytest.mark.parametrize("stand_in", [{"memory": 4 * 2**20}], indirect=True)
def test_offloading_fits_a_cache_that_the_gpu_cannot_hold(tmp_path, monkeypatch, stand_in):
    write_checkpoint(tmp_path, **ODD_SIZES | {"num_hidden_layers": 8})
    sizes = {"max_batch_size": 4, "max_cache_len": 2048}
    with pytest.raises(lamina.LaminaError, match=r"on cuda:0, .* needs"):
        on_gpu(tmp_path, **sizes)
    engine = on_gpu(tmp_path, offload_cache=True, **sizes)
    assert engine.stats.cache_bytes > stand_in.memory > stand_in.peak
    monkeypatch.setattr(host, "free_memory", lambda: engine.stats.cache_bytes)
    with pytest.raises(lamina.LaminaError, match="on the host, the offloaded cache needs"):
        on_gpu(tmp_path, offload_cache=True, **sizes)


@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device": "cuda:7"}, "this machine has 4 GPUs"),
        ({"device": "cuda", "model_impl": "transformers", "offload_cache": True}, "cannot offload"),
        ({"device": "cuda", "mode": "inductor", "offload_cache": True}, "cannot offload"),
    ],
)
def test_what_cannot_run_is_refused(llama, settings, message):
    with pytest.raises(lamina.LaminaError, match=message):
        lamina.load(llama.folder, **settings)


@pytest.mark.parametrize("model_type", ["gptj", "mixtral"])
def test_the_cuda_kernels_trace_for_a_compiler(tmp_path, monkeypatch, model_type):
    """On the CPU, whose tensors a tracer can follow."""
    monkeypatch.setattr(compiler, "_graph_compiler", lambda mode: lambda graph, inputs: graph)
    monkeypatch.setattr(ReferenceBackend, "dispatcher", staticmethod(CudaBackend(gpu=H100).dispatcher))
    oracle = write_family(tmp_path, model_type, **VARIED.get(model_type, {}))
    assert_matches(lamina.load(tmp_path, mode="inductor", **EXACT), oracle, random_prompts(1, 6, 9), max_new_tokens=4)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen3_moe"])
def test_inductor_inside_a_cuda_graph(tmp_path, model_type):
    oracle = write_family(tmp_path, model_type)
    assert_matches(on_gpu(tmp_path, mode="inductor", **EXACT), oracle, random_prompts(3, 11))
