"""Results in the formats of Thunder's benchmark and optimum-habana's script, for the tools that read those."""

import re
import time
from pathlib import Path

from lamina.bench.results import CellResult
from lamina.utils.files.writing import write_json

THUNDER_SAMPLES = ("iteration_times", "ttft_times", "prefill_times", "decode_times")


def save_for_thunder(cells: list[CellResult], folder: Path) -> None:
    stamp = time.strftime("%Y%m%d_%H%M%S")
    for cell in cells:
        settings = cell.settings
        model = re.sub(r"[^\w.-]+", "_", settings["model"]).strip("_.")[-120:]
        suffix = f"_{cell.index}" if len(cells) > 1 else ""
        content = {
            "config": {"model_name": settings["model"]} | settings,
            "metrics": cell.metrics,
            "detailed_metrics": {name: cell.samples[name] for name in THUNDER_SAMPLES},
        }
        write_json(folder / f"thunder_inference_{model}_{stamp}{suffix}.json", content)


def save_for_habana(cell: CellResult, inputs: list[str], outputs: list[str], folder: Path) -> None:
    metrics = cell.metrics
    content = {
        "throughput": metrics["throughput_tokens_per_sec"],
        "avg_first_token_latency": metrics["time_to_first_token_ms"] / 1000,
        "avg_rest_token_latency": metrics["time_between_output_tokens_ms"] / 1000,
        "avg_e2e_latency": metrics["total_time_ms"] / 1000,
        "input": [[text] for text in inputs],
        "output": [[text] for text in outputs],
    }
    write_json(folder / "results.json", content)
