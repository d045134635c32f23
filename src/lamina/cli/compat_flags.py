"""Thunder's and optimum-habana's benchmark flags. Each takes effect, is refused, or is reported as inactive."""

import argparse
from typing import Any

from lamina.cli.flags import SWITCH, Flags, flag_name
from lamina.cli.parser import Parser
from lamina.errors import UsageError, notice

VALUE: dict[str, Any] = {}
VALUES: dict[str, Any] = {"nargs": "+"}

# A switch that stands for a setting of Lamina's.
EQUIVALENTS = {
    "bf16": ("dtype", "bfloat16"),
    "use_hpu_graphs": ("mode", "graph"),
    "torch_compile": ("mode", "inductor"),
}

THUNDER_ONLY = "it is a setting of Thunder's own compiler"
COMPILER_ONLY = "it is a setting of torch.compile"
PROFILER_ONLY = "it is a setting of Habana's profiler"
INACTIVE = {
    "disable_moe_replacement": (SWITCH, "Lamina replaces nothing; --model-impl transformers runs the original experts"),
    **dict.fromkeys(["fx_report_folder", "thunder_cache"], (VALUE, THUNDER_ONLY)),
    **dict.fromkeys(["thunder_trace", "enable_thunder_cudagraph", "enable_nv_linear"], (SWITCH, THUNDER_ONLY)),
    **dict.fromkeys(["regional_compile", "force_static_compile"], (SWITCH, COMPILER_ONLY)),
    "cache_size_limit": (VALUE, COMPILER_ONLY),
    **dict.fromkeys(["profiling_warmup_steps", "profiling_steps"], (VALUE, PROFILER_ONLY)),
    **dict.fromkeys(["profiling_record_shapes", "profile_whole_sequences"], (SWITCH, PROFILER_ONLY)),
    "sdp_on_bf16": (SWITCH, "attention adds in float32"),
}
ALWAYS_ON = {"use_kv_cache": "uses its cache", "show_graphs_count": "shows the number of graphs"}

USE_A_FILE = "save the text, and give it as --prompts-file"
REFUSED = {
    **dict.fromkeys(["dataset_name", "dataset_max_samples"], (VALUE, USE_A_FILE)),
    **dict.fromkeys(["book_source", "run_partial_dataset"], (SWITCH, USE_A_FILE)),
    "input_embeds": (SWITCH, "give prompts, or leave it out for random tokens"),
    "simulate_dyn_prompt": (VALUES, "sweep the lengths with --input-length 32,64,128"),
    "penalty_alpha": (VALUE, "use greedy decoding, sampling or beams"),
    "force_words": (VALUES, "leave it out"),
    "use_flex_attention": (SWITCH, "leave it out: attention is already fused"),
    "decode_attn_batch_split": (VALUE, "leave it out: a decode step runs its whole batch at once"),
}
FUSED_ATTENTION = {"eager": False, "sdpa": True, "flash_attention_2": True, "gaudi_fused_sdpa": True}


def add_flags(parser: Parser) -> None:
    parser.add_argument_group(
        "other tools' flags",
        "Those of Thunder's benchmark and optimum-habana's script work too: see docs/migrating.md.",
    )
    hidden = {name: arguments for name, (arguments, _) in (INACTIVE | REFUSED).items()}
    hidden |= dict.fromkeys([*EQUIVALENTS, *ALWAYS_ON], SWITCH)
    hidden["attn_implementation"] = {"choices": FUSED_ATTENTION}
    for name, arguments in hidden.items():
        parser.add_argument(flag_name(name), help=argparse.SUPPRESS, **arguments)


def translate(flags: Flags) -> dict[str, str]:
    """Rewrites `flags` in Lamina's terms, and returns those that are inactive, with the reasons."""
    for name, (_, remedy) in REFUSED.items():
        if flags.get(name):
            raise UsageError(f"Lamina does not support --{name}; {remedy}")
    for name, behavior in ALWAYS_ON.items():
        if flags.get(name) is False:
            raise UsageError(f"Lamina always {behavior}; drop --no-{name}")
    for name, (setting, value) in EQUIVALENTS.items():
        if not flags.get(name):
            continue
        if flags.get(setting, [value]) != [value]:
            raise UsageError(
                f"--{name} means --{setting} {value}, but another {setting} is asked for; drop one of them"
            )
        flags[setting] = [value]
    if "attn_implementation" in flags:  # As in optimum-habana, --use_flash_attention overrides it.
        flags.setdefault("use_flash_attention", FUSED_ATTENTION[flags["attn_implementation"]])
    inactive = {name: reason for name, (_, reason) in INACTIVE.items() if flags.get(name)}
    for name, reason in inactive.items():
        notice(f"{name} has no effect: {reason}")
    return inactive
