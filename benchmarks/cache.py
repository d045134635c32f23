"""What a large cache costs."""

import torch
from harness import SMALL, Targets, main, on_lamina, on_transformers, random_prompts, take_turns
from transformers import AutoModelForCausalLM, StaticCache

import lamina


def capacity(targets: Targets) -> None:
    engines = {f"capacity {size}": lamina.load(SMALL, max_cache_len=size) for size in (256, 8192)}
    small, large = take_turns({n: on_lamina(e, random_prompts(1, 128), 16) for n, e in engines.items()}, 41).values()
    targets.within("decode step at capacity 8192 over 256", large.step / small.step, 0.05)


def in_transformers(targets: Targets) -> None:
    for dtype in (torch.bfloat16, torch.float32):
        model, prompts = AutoModelForCausalLM.from_pretrained(SMALL, dtype=dtype), random_prompts(1, 128)
        caches = {"StaticCache": StaticCache(model.config, 8192), "lamina.Cache": lamina.Cache(model.config, 8192)}
        contenders = {name: on_transformers(model, prompts, 32, cache) for name, cache in caches.items()}
        times = take_turns(contenders | {"DynamicCache": on_transformers(model, prompts, 32)}, 3)
        static, own, _ = (own.prefill + 31 * own.step for own in times.values())
        targets.at_least(f"transformers' generate in {dtype}, times StaticCache", static / own, 1.5)


if __name__ == "__main__":
    main(capacity, in_transformers)
