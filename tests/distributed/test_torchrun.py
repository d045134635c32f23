"""Real processes on loopback, against one rank."""

import json
import runpy
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from families import GEMMA4_EXPERTS, LATENT_EXPERTS, TINY, write_family
from launching import ENVIRONMENT, free_port, launcher
from quantized import EVEN_SIZES, as_in_q4_k_m, store_in_activation_order, write_delta_net_gguf, write_gguf
from support import QUICK, TOLERANCE, random_model, relative_error, write_checkpoint

PROGRAM = Path(__file__).with_name("program.py")
alone = runpy.run_path(str(PROGRAM))["outcome"]


def torchrun(ranks, *words, nodes=1):
    """One launcher for each node. Returns what they printed."""
    start = launcher(ranks, nodes)
    how = {"env": ENVIRONMENT, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([*start, f"--node-rank={node}", *map(str, words)], **how) for node in range(nodes)]
    printed = "".join(process.communicate(timeout=400)[0] for process in processes)
    assert [process.returncode for process in processes] == [0] * nodes
    return printed


def on_ranks(folder, ranks, cases, nodes=1):
    """Rank 0's outcomes, which every other rank's tokens and logits must equal."""
    torchrun(ranks, PROGRAM, folder, json.dumps(cases), nodes=nodes)
    first, *others = (torch.load(folder / f"{rank}.pt") for rank in range(ranks))
    for ours, theirs in (pair for other in others for pair in zip(first, other, strict=True)):
        assert ours == theirs if isinstance(ours, str) else torch.equal(ours["logits"], theirs["logits"])
    return first


def case(folder, model_type, settings=None, options=None, **fields):
    folder = folder / str(len(list(folder.iterdir())))
    write_family(folder, model_type, **fields)
    return [str(folder), settings or {}, options or {}]


def assert_like_one_rank(cases, outcomes):
    for (folder, settings, options), outcome in zip(cases, outcomes, strict=True):
        expected = alone(folder, settings | {"parallel": "none"}, options)
        assert relative_error(outcome["logits"], expected["logits"]) <= TOLERANCE, (folder, settings)


def test_quantized_checkpoints_keep_their_codes_on_two_ranks(tmp_path):
    cases = []
    for model_type, parallel in [("llama", "tp"), ("mixtral", "tp"), ("mixtral", "ep")]:
        folder = tmp_path / f"{model_type}-{parallel}"
        store_in_activation_order(folder, write_checkpoint(folder, model_type, **EVEN_SIZES))
        sizes = EVEN_SIZES | {"hidden_size": 256, "num_attention_heads": 8, "num_hidden_layers": 1}
        write_gguf(folder / "model.gguf", random_model(model_type, **sizes), as_in_q4_k_m)
        cases += [[str(path), {"parallel": parallel}, {}] for path in (folder, folder / "model.gguf")]
    write_delta_net_gguf(tmp_path / "hybrid.gguf", "Q4_K")
    cases.append([str(tmp_path / "hybrid.gguf"), {}, {}])
    outcomes = on_ranks(tmp_path, 2, cases)
    assert_like_one_rank(cases, outcomes)
    for case, outcome in zip(cases, outcomes, strict=True):
        assert outcome["weight_bytes"] < 0.9 * alone(case[0], {"parallel": "none"}, {})["weight_bytes"]


@pytest.mark.gpu
def test_two_gpus(tmp_path):
    cases = [
        case(tmp_path, name, {"device": "cuda", "parallel": how}) for name, how in [("gptj", "tp"), ("mixtral", "ep")]
    ]
    assert_like_one_rank(cases, on_ranks(tmp_path, 2, cases))


@pytest.mark.usefixtures("interpreter")
def test_two_ranks_on_tritons_kernels(tmp_path, monkeypatch):
    """In 16 bits, where only the first rank's part of a sum has the float32 residual in it."""
    monkeypatch.setitem(ENVIRONMENT, "LAMINA_BACKEND", "triton")
    folder, settings, options = case(
        tmp_path, "mixtral", {"dtype": "float16", "parallel": "ep"}, {"max_new_tokens": 2}, num_hidden_layers=1
    )
    [outcome] = on_ranks(tmp_path, 2, [[folder, settings, options]])
    expected = alone(folder, settings | {"parallel": "none", "mode": "eager"}, options)
    assert relative_error(outcome["logits"], expected["logits"]) < 5e-3


def test_two_ranks(tmp_path):
    wide = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "num_attention_heads": 4, "vocab_size": 288}
    cases = [case(tmp_path, "llama", **wide)] + [case(tmp_path, model_type) for model_type in TINY]
    cases += [case(tmp_path, name, {"parallel": "ep"}) for name in ("mixtral", "llama4_text", "deepseek_v4", "gpt_oss")]
    cases += [case(tmp_path, "nemotron_h", **LATENT_EXPERTS), case(tmp_path, "gemma4_text", **GEMMA4_EXPERTS)]
    cases += [case(tmp_path, "minimax_m2", num_key_value_heads=1)]
    cases += [case(tmp_path, "mixtral", {"quant": quant}, **wide) for quant in ("int8", "fp8", "nvfp4")]
    cases += [case(tmp_path, "falcon", alibi=True, new_decoder_architecture=True, num_kv_heads=2, bias=True)]
    cases += [
        case(tmp_path, "gpt2", {"mode": "eager"}),
        case(tmp_path, "qwen2", {"weights": "random"}, {"num_beams": 2}),
    ]
    unseeded, uneven = case(tmp_path, "llama", {}, {"do_sample": True}), case(tmp_path, "llama", num_key_value_heads=3)
    *outcomes, _, refusal = on_ranks(tmp_path, 2, [*cases, unseeded, uneven])
    assert_like_one_rank(cases, outcomes)
    assert "use one of 1, 3, 6" in refusal
    whole, replicated = alone(*cases[0]), 4 * (2 * 288 + 5) * 128  # the embedding, the head and the norms
    assert 2 * outcomes[0]["cache_bytes"] == whole["cache_bytes"]
    assert 2 * (outcomes[0]["weight_bytes"] - replicated) == whole["weight_bytes"] - replicated


def test_a_rank_without_the_native_kernels_takes_all_to_gloo(tmp_path, monkeypatch):
    monkeypatch.setitem(ENVIRONMENT, "RANK_WITHOUT_KERNELS", "1")
    monkeypatch.setitem(ENVIRONMENT, "LAMINA_TIMEOUT", "60")
    cases = [case(tmp_path, "llama")]
    assert_like_one_rank(cases, on_ranks(tmp_path, 2, cases))


@pytest.mark.parametrize(("ranks", "nodes"), [(4, 1), (2, 2)])
def test_four_ranks_and_two_nodes(tmp_path, ranks, nodes):
    cases = [case(tmp_path, "llama", num_attention_heads=4, hidden_size=44)]
    cases += [case(tmp_path, "qwen3_moe", {"parallel": how}, num_attention_heads=8) for how in ("tp", "ep")]
    assert_like_one_rank(cases, on_ranks(tmp_path, ranks, cases, nodes))


@pytest.mark.parametrize(
    "words",
    [["bench", *QUICK, "--profile"], ["layers", "--run-times", 3, "--batch-size", 2, "--enable-attention-dp"]],
    ids=["bench", "layers"],
)
def test_benchmarks_print_once_and_hold_each_ranks_times(tmp_path, words):
    write_family(tmp_path, "mixtral")
    printed = torchrun(2, "-m", "lamina", words[0], tmp_path, *words[1:], "--json", tmp_path / "r.json")
    [cell] = json.loads((tmp_path / "r.json").read_text())["cells"]
    assert (printed.count("real weights"), cell["settings"]["ranks"], len(cell["ranks"])) == (1, 2, 2)
    assert all("all_reduce" in {row["op"] for row in rank["profile"]["decode"]} for rank in cell["ranks"])


@pytest.mark.parametrize("hosts", [1, 2])
def test_a_killed_rank_stops_the_other_and_keeps_the_results(llama, tmp_path, hosts):
    """Without a launcher, which would end the other rank itself."""
    file, common = tmp_path / "r.json", {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    words = [sys.executable, "-m", "lamina", "bench", llama.folder, "--output-length", "2,30000", "--json", file]
    places = [ENVIRONMENT | common | {"RANK": str(rank), "LOCAL_WORLD_SIZE": str(2 // hosts)} for rank in range(2)]
    first, second = (subprocess.Popen(words, env=place, stderr=subprocess.PIPE, text=True) for place in places)
    try:
        while not file.exists() and first.poll() is None:
            time.sleep(0.1)
        time.sleep(1)
        second.kill()
        assert "has died" in first.communicate(timeout=60)[1]
    finally:
        for process in (first, second):
            process.kill()
            process.communicate()
    assert first.returncode == 1
    assert [cell["check"]["passed"] for cell in json.loads(file.read_text())["cells"]] == [True]
