"""What each rank runs: program.py OUT CASES, where CASES is JSON of [folder, settings, options]."""

import json
import os
import sys
from contextlib import nullcontext
from pathlib import Path

import torch

import lamina
from lamina.backends.cpu import native

PROMPTS = [[5], list(range(3, 140, 7)), list(range(200, 207))]


def outcome(folder, settings, options):
    """Without a GPU for each of two ranks, the stand-in takes its place."""
    from stand_in import StandIn

    needs_stand_in = settings.get("device") == "cuda" and torch.cuda.device_count() < 2
    with StandIn().installed() if needs_stand_in else nullcontext():
        return _outcome(folder, settings, options)


def _outcome(folder, settings, options):
    try:
        engine = lamina.load(folder, **{"dtype": "float32", "kv_dtype": "float32"} | settings)
    except lamina.LaminaError as error:
        return str(error)
    done = engine.generate(PROMPTS, **{"max_new_tokens": 6, "output_logits": True} | options)
    return {"tokens": [d.token_ids for d in done], "logits": torch.cat([d.logits for d in done])} | vars(engine.stats)


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1]))
    if os.environ["RANK"] == os.environ.get("RANK_WITHOUT_KERNELS"):
        native.lib = None
    torch.save([outcome(*case) for case in json.loads(sys.argv[2])], f"{sys.argv[1]}/{os.environ['RANK']}.pt")
