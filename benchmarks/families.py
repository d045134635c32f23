"""A hybrid, two mixtures at full depth, and the time that planning takes. The weights are random.

PLAN_FOLDERS names a folder of model folders for `plans`, which otherwise takes the presets.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import Targets, command, main, on_lamina, random_prompts, take_turns
from transformers import LlamaConfig

import lamina
from lamina.checkpoint import presets

HYBRID = "Qwen/Qwen3.5-2B"
PROMPT = 512
LLAMA = {"vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 24, "num_attention_heads": 16}
LLAMA |= {"num_key_value_heads": 4, "tie_word_embeddings": True}
STATED = ["--bandwidth", 1, "--flops", 1]  # so that nothing is measured
MIXTURES = {"openai/gpt-oss-20b": [], "Qwen/Qwen3-30B-A3B": ["--quant", "int4"]}


def prefill_flops(model: str) -> float:
    return command("plan", model, "--input-length", PROMPT, *STATED)["cells"][0]["metrics"]["prefill_flops"]


def write_llama(folder: str, flops: float) -> None:
    """With the MLP width, in whole blocks of 128, that comes nearest to these FLOPs."""

    def with_width(width: int) -> float:
        LlamaConfig(**LLAMA, intermediate_size=width).save_pretrained(folder)
        return prefill_flops(folder)

    narrow = with_width(128)
    blocks = 1 + round((flops - narrow) / (with_width(256) - narrow))
    print(f"    a Llama of width {128 * blocks} has {with_width(128 * blocks) / flops:.3f} times the FLOPs")


def hybrid(targets: Targets) -> None:
    [cell] = command("bench", HYBRID)["cells"]
    print(f"    step {cell['metrics']['time_between_output_tokens_ms']:.1f} ms, check {cell['check']}")
    targets.at_least("Qwen3.5-2B decode, share of the bandwidth limit", cell["metrics"]["decode_limit_share"], 0.85)
    with tempfile.TemporaryDirectory() as folder:
        write_llama(folder, prefill_flops(HYBRID))
        engines = {name: lamina.load(name, weights="random") for name in (HYBRID, folder)}
    prompts = random_prompts(1, PROMPT)
    own, llama = take_turns({name: on_lamina(engine, prompts, 8) for name, engine in engines.items()}, 5).values()
    targets.at_most("Qwen3.5-2B prefill of 512, times the Llama's", own.prefill / llama.prefill, 1.2)


def mixtures(targets: Targets) -> None:
    for model, flags in MIXTURES.items():
        [cell] = command("bench", model, *flags)["cells"]
        metrics = cell["metrics"]
        print(
            f"    prefill {metrics['prefill_time_ms']:.0f} ms, step {metrics['time_between_output_tokens_ms']:.1f} ms"
        )
        targets.holds(f"{model} passes its check", cell["check"]["passed"])
        targets.at_most(
            f"{model}, the process's peak GiB", resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20, 20
        )
        targets.at_least(f"{model} decode, share of the limit", metrics["decode_limit_share"], 0.8)


def plans(targets: Targets) -> None:
    """As a user runs it: a new process, which also measures the machine."""
    root = Path(os.environ.get("PLAN_FOLDERS") or Path(presets.__file__).parent)
    seconds = {}
    for config in sorted(root.rglob("config.json")):
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "lamina", "plan", config.parent], check=True, capture_output=True)
        seconds[config.parent.name] = time.perf_counter() - started
    slowest = max(seconds, key=seconds.__getitem__)
    targets.at_most(f"the slowest of {len(seconds)} plans, {slowest}, in seconds", seconds[slowest], 10)


if __name__ == "__main__":
    main(hybrid, mixtures, plans)
