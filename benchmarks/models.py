"""A 6B model at full depth, and a mixture of experts."""

import resource
import tempfile

import torch
from harness import Targets, command, main, on_lamina, on_transformers, random_prompts, take_turns
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import lamina

MOE = {"vocab_size": 32000, "hidden_size": 1024, "num_hidden_layers": 12, "num_attention_heads": 16}
MOE |= {"num_key_value_heads": 4, "num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 512}


def gptj(targets: Targets) -> None:
    metrics = command("bench", "EleutherAI/gpt-j-6b")["cells"][0]["metrics"]
    print(f"    prefill {metrics['prefill_time_ms']:.0f} ms, step {metrics['time_between_output_tokens_ms']:.0f} ms")
    targets.at_least("GPT-J decode, share of the bandwidth limit", metrics["decode_limit_share"], 0.75)
    targets.at_most("GPT-J, the process's peak GiB", resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20, 15)


def experts(targets: Targets) -> None:
    config, prompts = Qwen3MoeConfig(**MOE), random_prompts(1, 128)
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        metrics, engine = command("bench", folder)["cells"][0]["metrics"], lamina.load(folder, weights="random")
    size = f"a MoE of {metrics['weight_bytes'] / 1e9:.1f} GB"
    targets.at_least(f"{size}, decode, share of the limit", metrics["decode_limit_share"], 0.65)
    peers = {
        f"transformers {dtype} {how}": AutoModelForCausalLM.from_config(
            Qwen3MoeConfig(**MOE), dtype=dtype, experts_implementation=how
        )
        for dtype in (torch.float32, torch.bfloat16)
        for how in ("eager", "grouped_mm")
    }
    contenders = {name: on_transformers(model, prompts, 32) for name, model in peers.items()}
    own, *others = take_turns({"lamina": on_lamina(engine, prompts, 32)} | contenders, 5).values()
    targets.at_least(f"{size}, decode, times transformers' best", min(t.step for t in others) / own.step, 2.5)


if __name__ == "__main__":
    main(gptj, experts)
