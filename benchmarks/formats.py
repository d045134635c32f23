"""Each format's quality, size and speed."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from unittest.mock import patch

from harness import MEDIUM, SMALL, Targets, Times, command, main, on_lamina, random_prompts, take_turns

import lamina

# KL, size, speed
WEIGHTS = {"int8": (0.005, 0.56, 1.6), "fp8": (0.02, 0.56, 1.3), "int4": (0.21, 0.37, 1.7), "nvfp4": (0.21, 0.37, 1.7)}
CACHES = {"int8": 0.002, "fp8": 0.008}


def quality(targets: Targets) -> None:
    with tempfile.TemporaryDirectory() as folder:
        (text := Path(folder) / "prose.txt").write_text("\n".join(topics.values()))
        words = "eval", SMALL, "--text", text, "--max-tokens", 8192
        formats = "--compress-weights", "false", "--quant", f"none,{','.join(WEIGHTS)}"
        plain, *weights = (cell["metrics"] for cell in command(*words, *formats)["cells"])
        with patch.dict(os.environ, LAMINA_DOT="float32"):
            unrounded = [cell["metrics"] for cell in command(*words, "--quant", "int4,nvfp4")["cells"]]
        caches = [cell["metrics"] for cell in command(*words, "--kv-dtype", ",".join(CACHES))["cells"]]
    for name, own in zip(["bfloat16", *WEIGHTS, *CACHES], [plain, *weights, *caches], strict=True):
        print(
            "    {}: KL {kl_divergence:.2g}, perplexity {perplexity:.2f}, {top1_agreement:.1%} agree".format(
                name, **own
            )
        )
    for (name, (kl, size, _)), own in zip(WEIGHTS.items(), weights, strict=True):
        targets.at_most(f"{name} weights, KL", own["kl_divergence"], kl)
        targets.at_most(f"{name} weights, bytes over bfloat16", own["weight_bytes"] / plain["weight_bytes"], size)
    for name, own, exact in zip(("int4", "nvfp4"), weights[2:], unrounded, strict=True):
        targets.at_most(
            f"{name}, KL that rounding activations adds", own["kl_divergence"] - exact["kl_divergence"], 0.003
        )
    plain, *sized = (
        cell["metrics"] for cell in command("plan", SMALL, "--kv-dtype", f"bfloat16,{','.join(CACHES)}")["cells"]
    )
    for (name, kl), own, sizes in zip(CACHES.items(), caches, sized, strict=True):
        targets.at_most(f"{name} cache, KL", own["kl_divergence"], kl)
        targets.at_most(f"{name} cache, bytes over bfloat16", sizes["cache_bytes"] / plain["cache_bytes"], 0.56)


def weight_speed(targets: Targets) -> None:
    engines = {name: lamina.load(MEDIUM, quant=name, compress_weights=False) for name in ("none", *WEIGHTS)}
    times = take_turns({name: on_lamina(engine, random_prompts(1, 128), 32) for name, engine in engines.items()}, 11)
    for name, (_, _, speed) in WEIGHTS.items():
        targets.at_least(f"360M {name} decode, times bfloat16", times["none"].step / times[name].step, speed)


def cache_speed(targets: Targets) -> None:
    def decoding(kv_dtype: str) -> Callable[[], Times]:
        engine = lamina.load(SMALL, kv_dtype=kv_dtype)
        prompts = random_prompts(8, 2048)
        engine.generate(prompts, max_new_tokens=16)  # The timed calls find the prompts in the cache.
        return on_lamina(engine, prompts, 16, reuse_prefix=True)

    times = take_turns({name: decoding(name) for name in ("float16", *CACHES)}, 11)
    for name in CACHES:
        targets.at_least(f"135M, 8 x 2048, {name} cache, times float16", times["float16"].step / times[name].step, 1)


if __name__ == "__main__":
    main(quality, weight_speed, cache_speed)
