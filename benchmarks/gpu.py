"""On a GPU: Lamina against transformers, compiled over its StaticCache. There are no targets yet."""

import torch
import transformers
from harness import MEDIUM, Targets, main, on_lamina, on_transformers, random_prompts, take_turns

import lamina

PROMPT, NEW = 128, 48


def against_transformers(_: Targets) -> None:
    print(torch.cuda.get_device_name())
    model = transformers.AutoModelForCausalLM.from_pretrained(MEDIUM, dtype=torch.bfloat16).to("cuda")
    settings = {"graph": {}, "inductor": {"mode": "inductor"}, "fp8": {"quant": "fp8"}}
    engines = {name: lamina.load(MEDIUM, device="cuda", **own) for name, own in settings.items()}
    for rows in (1, 16):
        print(f"batch {rows}")
        prompts = random_prompts(rows, PROMPT)
        static = transformers.StaticCache(model.config, PROMPT + NEW)  # On a GPU, generate compiles for this cache.
        contenders = {name: on_lamina(engine, prompts, NEW) for name, engine in engines.items()}
        times = take_turns(contenders | {"transformers": on_transformers(model, prompts, NEW, static)})
        for name in engines:
            print(f"    {name} decodes {times['transformers'].step / times[name].step:.2f} times as fast")


if __name__ == "__main__":
    main(against_transformers)
