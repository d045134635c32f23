"""The cells and their targets. A peer is the fastest other engine with weights of that size, in that phase."""

import torch
from harness import MEDIUM, SMALL, Targets, Times, command, main

from peers.race import Cell, Entrant, race

PREFILL, DECODE = 0, 1
LAMINA = Entrant("Lamina", 16, {})
QUANTISED = {name: Entrant("Lamina", 4 if name == "nvfp4" else 8, {"quant": name}) for name in ("int8", "fp8", "nvfp4")}
# Without instructions for it, bfloat16 is no peer's best, and a trial of it takes minutes.
HAS_BFLOAT16 = bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def llama_cpp(bits: int, *kinds: str) -> list[Entrant]:
    return [Entrant("llama.cpp", bits, {"kind": kind, "flash": flash}) for kind in kinds for flash in (True, False)]


def ctranslate2(bits: int, kind: str) -> list[Entrant]:
    return [Entrant("CTranslate2", bits, {"kind": kind, "packed": packed}) for packed in (False, True)]


PEERS = llama_cpp(16, "F16", *["BF16"] * HAS_BFLOAT16) + ctranslate2(16, "float32")
PEERS += [
    Entrant("transformers", 16, {"dtype": dtype, "compiled": compiled})
    for dtype in ["float32", *["bfloat16"] * HAS_BFLOAT16]
    for compiled in (False, True)
]


def lead(times: dict[Entrant, Times], ours: Entrant, phase: int) -> float:
    peers = (own[phase] for other, own in times.items() if other.bits == ours.bits and other.engine != "Lamina")
    return min(peers) / times[ours][phase]


def short(targets: Targets) -> None:
    metrics = command("bench", MEDIUM, "--output-length", 48, "--num-iterations", 9)["cells"][0]["metrics"]
    targets.at_least("decode, share of the bandwidth limit", metrics["decode_limit_share"], 0.85)
    targets.at_least("prefill, share of the FLOP limit", metrics["prefill_limit_share"], 0.70)
    times = race(Cell(MEDIUM, 1, 128, 48), [LAMINA, *PEERS])
    targets.at_least("decode, over the peer", lead(times, LAMINA, DECODE), 1.8)
    targets.at_least("prefill, over the peer", lead(times, LAMINA, PREFILL), 1.4)


def batch(targets: Targets) -> None:
    times = race(Cell(SMALL, 16, 128, 48), [LAMINA, *PEERS], rounds=3)
    targets.at_least("decode, over the peer", lead(times, LAMINA, DECODE), 2.5)


def long(targets: Targets) -> None:
    times = race(Cell(SMALL, 1, 2048, 128), [LAMINA, *PEERS], rounds=3)
    targets.at_least("prefill, over the peer", lead(times, LAMINA, PREFILL), 1.7)
    targets.at_least("decode, over the peer", lead(times, LAMINA, DECODE), 2.2)


def quantized(targets: Targets) -> None:
    peers = [*llama_cpp(8, "Q8_0"), *ctranslate2(8, "int8"), *llama_cpp(4, "Q4_0")]
    times = race(Cell(MEDIUM, 1, 128, 48), [LAMINA, *QUANTISED.values(), *peers])
    targets.at_least("int8 decode, over the peer", lead(times, QUANTISED["int8"], DECODE), 1.5)
    targets.at_least("int8 prefill, over the peer", lead(times, QUANTISED["int8"], PREFILL), 1.0)
    targets.at_least("fp8 decode, over bfloat16", times[LAMINA].step / times[QUANTISED["fp8"]].step, 1.4)
    targets.at_least("nvfp4 decode, over Q4_0", lead(times, QUANTISED["nvfp4"], DECODE), 1.7)


main(short, batch, long, quantized)
