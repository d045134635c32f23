"""Each static-shape option: what it changes, and that the logits are not among that."""

import json
import shutil

import pytest
import torch
from families import python_ops
from support import EXACT, MODES, assert_matches, core_of, on_this_thread, random_prompts

import lamina
from lamina.backends.cpu.backend import CpuBackend
from lamina.backends.reference.memory import TensorTracker
from lamina.engine.options import ShapeOptions
from lamina.runner import ModelRunner

TOKEN_BYTES = 2 * 2 * 2 * 10 * 4  # layers, keys and values, heads, dim, bytes


class Probe:
    """An engine whose every call is held against the oracle, and whose steps are noted."""

    def __init__(self, tiny, monkeypatch, **settings):
        self.engine, self._oracle, self.steps = lamina.load(tiny.folder, **EXACT | settings), tiny.model, []
        run = ModelRunner.run

        def noting(runner, cache, sequences, *rest):
            self.steps.append(
                (cache.shape.capacity, [(len(sequence.token_ids), sequence.num_logits) for sequence in sequences])
            )
            return run(runner, cache, sequences, *rest)

        monkeypatch.setattr(ModelRunner, "run", noting)

    def __call__(self, *lengths, **options):
        self.steps.clear()
        options = {"reuse_prefix": False} | options
        self.done = assert_matches(self.engine, self._oracle, random_prompts(*lengths), **options)
        return self.engine.stats

    def ops(self):
        [graphs] = core_of(self.engine).runner.graphs.values()
        return [name for graph in graphs.values() for name in graph.layers_graph.tape.op_names]


@pytest.fixture
def probe(llama, monkeypatch):
    return Probe(llama, monkeypatch)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", [name for name, f in ShapeOptions.model_fields.items() if isinstance(f.default, bool)])
def test_no_switch_changes_the_logits(mistral, mode, name):
    options = {name: not ShapeOptions.model_fields[name].default, "tolerance": 4e-3 if name == "logits_bf16" else 2e-4}
    assert_matches(lamina.load(mistral.folder, mode=mode, **EXACT), mistral.model, random_prompts(3, 140), **options)


def test_static_shapes(probe):
    assert probe(5, static_shapes=False).graphs_recorded == 0
    assert [capacity for capacity, _ in probe.steps] == list(range(5, 13))
    stats = probe(5)
    assert (stats.graphs_recorded, stats.cache_bytes) == (1, 13 * TOKEN_BYTES)


def test_reuse_cache(probe):
    stats = [probe(5, reuse_cache=False) for _ in range(2)][-1]
    assert (stats.cache_bytes, stats.cache_allocations, stats.graphs_recorded) == (0, 2, 2)
    assert probe(9, 9) == probe(4)


def test_bucket_size(probe):
    assert probe(8, bucket_size=8, max_new_tokens=12).cache_allocations == 3
    assert [capacity for capacity, _ in probe.steps] == [8] + [16] * 8 + [24] * 3


def test_bucket_internal(probe):
    stats = probe(8, bucket_size=8, bucket_internal=True, reuse_cache=True, max_new_tokens=12)
    assert (stats.cache_allocations, stats.cache_bytes) == (1, 20 * TOKEN_BYTES)
    assert "true length" in probe.done[0].inactive["bucket_internal"]


@pytest.mark.parametrize(("reduce", "graphs"), [(False, 4), (True, 2)])
def test_limit_graphs_and_reduce_recompile(probe, reduce, graphs):
    options = {"limit_hpu_graphs": False, "bucket_size": 8, "bucket_internal": True, "reduce_recompile": reduce}
    assert [probe(length, **options) for length in (16, 11, 9)][-1].graphs_recorded == graphs


def test_the_graphs_kept_are_bounded(probe):
    for length in range(CpuBackend.max_graphs + 5, 1, -1):
        probe(length, limit_graphs=False, max_new_tokens=1)
    assert [len(graphs) for graphs in core_of(probe.engine).runner.graphs.values()] == [CpuBackend.max_graphs]


def test_clear_graphs_cache(probe):
    stats = [probe(5, clear_hpu_graphs_cache=True) for _ in range(3)][-1]
    assert (stats.graphs_recorded, stats.cache_allocations) == (3, 1)


@pytest.mark.parametrize(("trim", "outputs"), [(True, 1), (False, 9)])
def test_trim_logits(probe, trim, outputs):
    probe(9, trim_logit=trim)
    assert probe.steps[0][1] == [(9, outputs)]


def test_ignore_eos_does_not_suppress_the_end_token(probe):
    probe(5)
    tokens = probe.done[0].token_ids
    probe(5, eos_token_id=tokens[0], ignore_eos=True)
    assert probe.done[0].token_ids == tokens
    probe(5, eos_token_id=tokens[0], ignore_eos=False)
    assert probe.done[0].token_ids == tokens[:1]


@pytest.mark.parametrize("name", ["use_flash_attention", "flash_attention_causal_mask"])
def test_attention_that_the_kernels_lack_runs_on_the_reference(probe, name):
    probe(5, **{name: False})
    assert python_ops(probe.engine) == ["attention"] * 2


def test_materialised_scores_take_memory_and_recompute_saves_it(llama):
    def peak(**options):
        engine = on_this_thread(lamina.load(llama.folder))
        with TensorTracker() as allocations:
            engine.generate(random_prompts(512), max_new_tokens=1, **options)
        return allocations.peak

    whole, chunked = peak(use_flash_attention=False), peak(use_flash_attention=False, flash_attention_recompute=True)
    assert whole > 6 * 512 * 512 * 4
    assert peak() < chunked < whole / 2


def test_fast_softmax_is_another_exponential(probe):
    probe(30)
    exact = probe.done[0].logits
    probe(30, flash_attention_fast_softmax_mode=True)
    assert 1e-6 < (probe.done[0].logits - exact).abs().max() < 1e-3


def test_logits_bf16(probe):
    probe(5, logits_bf16=True, tolerance=4e-3)
    assert probe.done[0].logits.dtype == torch.bfloat16


@pytest.mark.parametrize(("fused", "separate"), [(True, 0), (False, 4)])
def test_use_fused_rope(probe, fused, separate):
    probe(5, use_fused_rope=fused)
    assert probe.ops().count("rope") == separate


def test_attn_batch_split(probe):
    probe(1, 2, 3, 4, 5, attn_batch_split=2)
    assert [[tokens for tokens, _ in sequences] for _, sequences in probe.steps[:2]] == [[1, 2, 3], [1, 1, 1, 4, 5]]


def test_valid_sequence_lengths(probe):
    short, long = random_prompts(3, 7)
    padded, lengths = torch.tensor([[0] * 4 + short, long]), torch.tensor([3, 7])
    expected = probe.engine.generate([short, long], max_new_tokens=5)
    assert probe.engine.generate(padded, valid_sequence_lengths=lengths, max_new_tokens=5) == expected


def test_an_option_that_cannot_matter_is_noticed_once(probe, caplog):
    for _ in range(2):
        probe(5, attn_softmax_bf16=True, top_p=0.5)
    assert set(probe.done[0].inactive) == {"attn_softmax_bf16", "top_p"}
    assert caplog.text.count("attn_softmax_bf16") == 1


def test_a_finished_slot_is_refilled_at_once(llama, monkeypatch):
    probe = Probe(llama, monkeypatch, max_batch_size=2)
    probe(4, 5, 6)
    probe(4, 5, 6, eos_token_id=probe.done[0].token_ids[1], ignore_eos=False)
    assert [[tokens for tokens, _ in sequences] for _, sequences in probe.steps[:4]] == [[4, 5], [1, 1], [1, 6], [1, 1]]


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_longer_prompt_prefills_only_its_new_part(request, monkeypatch, family):
    tiny = request.getfixturevalue(family)
    probe, [first] = Probe(tiny, monkeypatch), random_prompts(20)
    probe(20)
    second = first + probe.done[0].token_ids + [1, 2, 3]
    for prompt, options, prefilled in [
        (second, {}, 4),
        (second[:15] + [9, 9], {}, 2 if family == "llama" else 17),  # noqa: RUF005  The ring has lost those keys.
        (second, {"reuse_prefix": False}, 31),
    ]:
        probe.steps.clear()
        assert_matches(probe.engine, tiny.model, [prompt], **options)
        assert probe.steps[0][1] == [(prefilled, 1)]


def test_options_come_from_the_call_then_the_config_then_the_checkpoint(llama, tmp_path):
    folder = shutil.copytree(llama.folder, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"max_new_tokens": 3, "typical_p": 0.5, "odd": 1}))
    engine, config = lamina.load(folder), lamina.GenerationConfig(max_new_tokens=4)
    calls = [engine.generate("a"), engine.generate("a", config), engine.generate("a", config, max_new_tokens=5)]
    assert [len(done.token_ids) for [done] in calls] == [3, 4, 5]
    assert list(calls[0][0].inactive) == ["typical_p"]


def test_a_config_with_a_key_that_is_no_name_is_refused(llama):
    with pytest.raises(lamina.LaminaError, match="generation_config has the key 1"):
        lamina.load(llama.folder).generate("a", {1: 2})


def test_generation_config_saves_and_loads_optimum_habanas_file(llama, tmp_path):
    habana = {"static_shapes": True, "bucket_size": 8, "bucket_internal": True, "reuse_cache": True}
    habana |= {"limit_hpu_graphs": False, "trim_logits": True, "use_fused_rope": None, "attn_batch_split": 1}
    habana |= {"max_new_tokens": 6, "use_flex_attention": False, "transformers_version": "4.49.0"}
    (tmp_path / "generation_config.json").write_text(json.dumps(habana))
    lamina.GenerationConfig.from_pretrained(tmp_path).save_pretrained(tmp_path / "again")
    config, engine = lamina.GenerationConfig.from_pretrained(tmp_path / "again"), lamina.load(llama.folder)
    assert (config.bucket_size, config.limit_graphs, config.limit_hpu_graphs) == (8, False, False)
    assert len(engine.generate("abc", config)[0].token_ids) == 6
    assert engine.stats.graphs_recorded == 2
