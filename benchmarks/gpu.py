"""The targets on an H100, with random weights. `make test-gpu` runs each part as a stage of its own."""

import subprocess
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import transformers
from harness import Targets, command, main, on_lamina, on_transformers, random_prompts, take_turns

import lamina
from lamina import ops
from lamina.backends import create_backend
from lamina.backends.triton.kernels import linear
from lamina.checkpoint.presets import find_preset
from lamina.config import Settings
from lamina.ops.weight import WeightSpec
from lamina.quant import Unquantized

LLAMA = "meta-llama/Llama-3.1-8B"
GPTJ = "EleutherAI/gpt-j-6b"
PROMPT, NEW = 128, 128
# Batch, input and output; and the tokens/s that optimum-habana publishes for bfloat16 and for fp8.
GPTJ_CELLS = {(32, 128, 2048): (1562, 2859), (32, 2048, 128): (766, 1258), (16, 2048, 2048): (800, 1451)}
LLAMA_MATRICES = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]


def cell_of(targets: Targets, what: str, *words: object) -> dict[str, Any] | None:
    """The metrics of a command's one cell. A failure counts as a miss, and lets the other cells run."""
    try:
        [cell] = command(*words, "--device", "cuda", "--weights", "random")["cells"]
    except subprocess.CalledProcessError:
        cell = None
    targets.holds(f"{what} runs and passes its check", bool(cell and cell["check"].get("passed")))
    return cell and cell["metrics"]


def sizes(batch: int, inputs: int, outputs: int, iterations: int) -> list[object]:
    lengths = ["--batch-size", batch, "--input-length", inputs, "--output-length", outputs]
    return [*lengths, "--num-iterations", iterations, "--warmup-iterations", 1]


def load_llama(**settings: Any) -> lamina.Engine:
    return lamina.load(LLAMA, weights="random", device="cuda", **settings)


def decode(targets: Targets) -> None:
    if metrics := cell_of(targets, "Llama-3.1-8B", "bench", LLAMA, *sizes(1, PROMPT, NEW, 5)):
        targets.at_least("batch 1 decode, share of the bandwidth", metrics["decode_limit_share"], 0.8)
    config = transformers.AutoConfig.from_pretrained(find_preset(LLAMA).folder)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    static = transformers.StaticCache(config, PROMPT + NEW)  # On a GPU, generate compiles for this cache.
    prompts = random_prompts(1, PROMPT)
    times = take_turns(
        {"lamina": on_lamina(load_llama(), prompts, NEW), "transformers": on_transformers(model, prompts, NEW, static)}
    )
    targets.at_least("decode over compiled transformers", times["transformers"].step / times["lamina"].step, 1.2)


def quantized(targets: Targets) -> None:
    prompts = random_prompts(1, PROMPT)
    engines = {"bfloat16": load_llama(), "fp8": load_llama(quant="fp8"), "int4": load_llama(quant="int4")}
    times = take_turns({name: on_lamina(engine, prompts, NEW) for name, engine in engines.items()})
    for name, target in {"fp8": 1.6, "int4": 2.2}.items():
        targets.at_least(f"decode in {name} over bfloat16", times["bfloat16"].step / times[name].step, target)


def prefill(targets: Targets) -> None:
    if metrics := cell_of(targets, "Llama-3.1-8B", "bench", LLAMA, *sizes(1, 2048, 2, 10)):
        targets.at_least("prefill of 2,048, share of the bfloat16 peak", metrics["prefill_limit_share"], 0.65)


def gptj(targets: Targets, column: int, *flags: str) -> None:
    for shape, published in GPTJ_CELLS.items():
        what = f"GPT-J at {' / '.join(map(str, shape))}"
        if metrics := cell_of(targets, what, "bench", GPTJ, *sizes(*shape, 1), *flags):
            targets.at_least(f"{what}, tokens/s", metrics["throughput_tokens_per_sec"], published[column])


def gptj_bfloat16(targets: Targets) -> None:
    gptj(targets, 0, "--dtype", "bfloat16")


def gptj_fp8(targets: Targets) -> None:
    gptj(targets, 1, "--dtype", "bfloat16", "--quant", "fp8", "--kv-dtype", "fp8")


def experts(targets: Targets) -> None:
    thunder = ["--model-name", "meta-llama/Llama-4-Maverick-17B-128E", "--num-layers", 2, *sizes(1, 2048, 128, 5)]
    if metrics := cell_of(targets, "Thunder's Llama 4 command", "bench", *thunder):
        print(f"    share of the limit: prefill {metrics['prefill_limit_share']:.2f}")
        print(f"    share of the limit: decode {metrics['decode_limit_share']:.2f}")
    layers = ["layers", "deepseek-ai/DeepSeek-V4-Flash", "--layer-indices", "2,3"]
    for run_type, (batch, new, cached) in {"CTX": (1, 8193, 0), "GEN": (32, 1, 8193)}.items():
        shape = ["--run-type", run_type, "--batch-size", batch, "--seq-len-q", new, "--seq-len-kv-cache", cached]
        if metrics := cell_of(targets, f"DeepSeek-V4's slice in {run_type}", *layers, *shape):
            print(f"    share of the limit: {metrics['limit_share']:.2f}")


def matmuls(_: Targets) -> None:
    """For setting `CUBLAS_TOKENS` and `CUBLAS_FP8_TOKENS`. Llama's four matrices together overflow the L2 cache."""
    backend = create_backend(Settings(device="cuda")).clone(weight_dtype=torch.bfloat16)
    for scheme in (Unquantized(dtype=torch.bfloat16), backend.weight_scheme("fp8")):
        weights = [backend.create_weight(WeightSpec(scheme, *shape)) for shape in LLAMA_MATRICES]
        for weight in weights:
            codes = scheme.quantize(torch.randn(weight.out_features, weight.in_features) / 64)
            weight.load(backend.allocate_weights(weight.nbytes), codes.slice_rows)
        for tokens in (1, 2, 8, 16, 32, 64, 128, 2048):
            triton, cublas = (microseconds(backend, weights, tokens, limit) for limit in (tokens, 0))
            print(f"    {scheme.name}, {tokens} tokens: Triton {triton:.0f} us, cuBLAS {cublas:.0f} us")


def microseconds(backend: Any, weights: list[ops.PackedWeight], tokens: int, cublas_beyond: int) -> float:
    inputs = [torch.randn(tokens, w.in_features, dtype=torch.bfloat16, device=backend.device) for w in weights]
    stages = [partial(lambda x, weight, _: ops.linear(x, weight), *pair) for pair in zip(inputs, weights, strict=True)]
    with patch.multiple(linear, CUBLAS_TOKENS=cublas_beyond, CUBLAS_FP8_TOKENS=cublas_beyond):
        graph = backend.capture(stages, inputs)
    rounds = 50
    graph.replay(tokens)
    with backend.timer("matmuls") as timer:
        for _ in range(rounds):
            graph.replay(tokens)
    return 1e6 * timer.seconds / rounds


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    main(decode, quantized, prefill, gptj_bfloat16, gptj_fp8, experts, matmuls)
