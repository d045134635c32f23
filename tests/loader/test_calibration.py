"""optimum-habana's two runs, `lamina calibrate` and `lamina eval`."""

import json
from pathlib import Path
from typing import get_args

import pytest
import torch
from families import write_family
from support import EXACT, MODES, ODD_SIZES, core_of, oracle_logits, random_prompts, relative_error, write_checkpoint

import lamina
from lamina.loader.calibration.quant_config import ScaleMethod

TEXT = "The quick brown fox jumps over the lazy dog. " * 4
STATISTICS = Path("out/measure_hooks_maxabs.json")
DOWN = "model.layers.1.mlp.down_proj"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(TEXT)


def quant_config(mode, **more):
    fields = {"method": "HOOKS", "mode": mode, "observer": "maxabs", "dump_stats_path": "./out/measure"}
    Path(f"{mode}.json").write_text(json.dumps(fields | more))
    return f"{mode}.json"


@pytest.mark.parametrize("model_impl", ["lamina", "transformers"])
def test_a_measuring_run_records_the_true_amax(llama, monkeypatch, model_impl):
    monkeypatch.setenv("QUANT_CONFIG", quant_config("MEASURE"))
    [prompt], seen = random_prompts(5), []
    [done] = lamina.load(llama.folder, model_impl=model_impl, **EXACT).generate([prompt], max_new_tokens=20)
    with llama.model.get_submodule(DOWN).register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        cache = llama.model(torch.tensor([prompt + done.token_ids[:-1]])).past_key_values
    nodes = json.loads(STATISTICS.read_text())["Nodes"]
    assert nodes[DOWN]["inputs"] == pytest.approx([seen[0].abs().max().item()], rel=1e-4)
    assert nodes[DOWN]["params"]["weight"] == llama.model.get_submodule(DOWN).weight.abs().max().item()
    assert nodes["model.layers.0.self_attn.k_cache"]["inputs"] == pytest.approx(
        [cache.layers[0].keys.abs().max().item()]
    )


@pytest.mark.parametrize("method", get_args(ScaleMethod))
def test_a_quantizing_run_uses_them(llama, cli, method):
    config, [tokens] = quant_config("QUANTIZE", scale_method=method), random_prompts(9)
    cli("calibrate", llama.folder, "--text", "text.txt", "--quant", config)
    engine = lamina.load(llama.folder, quant=config)
    assert 1e-3 < relative_error(engine.logits(tokens), oracle_logits(llama.model, tokens)) < 0.35
    exact_scale = json.loads(STATISTICS.read_text())["Nodes"][DOWN]["inputs"][0] / (448 * 0.25)
    expected = {"unit_scale": 1, "maxabs_arbitrary": exact_scale}.get(
        method, 2 ** torch.tensor(exact_scale).log2().ceil().item()
    )
    assert core_of(engine).loaded.model.layers[1].mlp.down.weight.input_hook.keywords["scale"] == pytest.approx(
        expected
    )
    keys = core_of(engine).cache_manager.cache.layers[0].kv.keys
    assert keys.data.dtype == torch.float8_e4m3fn
    assert keys.scales[0, :, :9].unique().tolist() == pytest.approx([keys.static_scale], rel=4e-3)


def test_allow_and_block_lists(llama):
    lists = {"whitelist": {"types": ["Linear"], "names": ["mlp"]}, "blocklist": {"types": [], "names": ["layers.0"]}}
    loaded = core_of(
        lamina.load(llama.folder, quant=quant_config("QUANTIZE", scale_method="unit_scale", **lists))
    ).loaded
    in_fp8 = {name for weight in loaded.weight_store.packed if weight.scheme.name != "float32" for name in weight.names}
    assert in_fp8 == {f"model.layers.1.mlp.{name}_proj" for name in ("gate", "up", "down")}
    assert loaded.cache_layout.dtypes == [torch.float16] * 2


@pytest.mark.parametrize("model_type", ["gpt2", "llama4_text", "deepseek_v3", "deepseek_v4"])
@pytest.mark.parametrize("mode", MODES)
def test_both_runs_in_other_families(tmp_path, model_type, mode):
    oracle, [tokens] = write_family(tmp_path / "m", model_type), random_prompts(20)
    lamina.load("m", mode=mode, quant=quant_config("MEASURE", measure_exclude="NONE")).generate(
        [tokens], max_new_tokens=3
    )
    logits = lamina.load("m", mode=mode, quant=quant_config("QUANTIZE")).logits(tokens)
    assert ((logits - oracle_logits(oracle, tokens)).norm(dim=1) / logits.norm(dim=1)).median() < 0.3
    assert any("outputs" in node for node in json.loads(STATISTICS.read_text())["Nodes"].values())


def test_missing_or_mismatched_statistics_are_never_a_scale_of_one(llama, cli):
    config = quant_config("QUANTIZE")
    with pytest.raises(lamina.LaminaError, match="no statistics"):
        lamina.load(llama.folder, quant=config)
    cli("calibrate", llama.folder, "--text", "text.txt", "--dump-stats-path", "out/measure")
    write_checkpoint("other", seed=1, **ODD_SIZES)
    with pytest.raises(lamina.LaminaError, match=f"measured on {llama.folder}"):
        lamina.load("other", quant=config)
    content = json.loads(STATISTICS.read_text())
    del content["Nodes"][DOWN]
    STATISTICS.write_text(json.dumps(content))
    with pytest.raises(lamina.LaminaError, match=DOWN):
        lamina.load(llama.folder, quant=config)


@pytest.mark.parametrize(
    ("fields", "message"), [({"scale_metod": "x"}, "did you mean scale_method"), ({"fp8_config": "E5M2"}, "e4m3")]
)
def test_a_bad_quant_config(llama, fields, message):
    with pytest.raises(lamina.LaminaError, match=message):
        lamina.load(llama.folder, quant=quant_config("QUANTIZE", **fields))


def test_eval_against_a_direct_calculation(llama, cli, monkeypatch):
    monkeypatch.setattr("lamina.bench.quality.STEP_LOGITS", 1)
    [cell] = cli("eval", llama.folder, "--text", "text.txt", "--quant", "nvfp4", "--kv-dtype", "float32", saved=True)[
        "cells"
    ]
    engine = lamina.load(llama.folder, quant="nvfp4", **EXACT)
    tokens = engine.tokenizer.encode(TEXT)
    p, q = oracle_logits(llama.model, tokens[:-1]), engine.logits(tokens[:-1])
    expected = {
        "perplexity": torch.nn.functional.cross_entropy(q, torch.tensor(tokens[1:])).exp(),
        "kl_divergence": torch.nn.functional.kl_div(q.log_softmax(1), p.softmax(1), reduction="batchmean"),
        "top1_agreement": (p.argmax(1) == q.argmax(1)).float().mean(),
    }
    assert {name: cell["metrics"][name] for name in expected} == pytest.approx(
        {n: float(v) for n, v in expected.items()}, rel=1e-2
    )


def test_per_layer_prints_a_mapping_that_meets_the_budget(llama, cli):
    command = "eval", llama.folder, "--text", "text.txt"
    [everything] = cli(*command, "--per-layer", "--kl-budget", "1", saved=True)["cells"]
    alone = everything["layer_kl_divergence"]
    budget = (min(alone) + everything["metrics"]["kl_divergence"]) / 2
    mapping = cli(*command, "--per-layer", "--kl-budget", budget).out.splitlines()[-1].split("'")[1]
    assert json.loads(mapping) == {"default": "float16", str(alone.index(min(alone))): "fp8"}
    assert cli(*command, "--kv-dtype", mapping, saved=True)["cells"][0]["metrics"]["kl_divergence"] <= budget
