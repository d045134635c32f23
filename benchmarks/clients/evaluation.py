"""lm-evaluation-harness must give the server the scores that it gives transformers."""

import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from harness import SMALL, Targets
from servers import lamina_server

from clients.programs import ROOT, run_client

CHOICE_TASK = "lamina_choice"
TEXT_TASK = "lamina_text"
MAX_DIFFERENCE = 5e-4  # nats, over all of a choice's tokens


class Evaluation(NamedTuple):
    scores: dict[str, Any]
    log_likelihoods: list[float]  # of every choice of every question
    are_greedy: list[str]  # likewise
    texts: list[str]


def evaluate(model: str, arguments: str, *flags: str) -> Evaluation:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        words = ["run", "--model", model, "--model_args", arguments, *flags, "--batch_size", "8"]
        words += ["--include_path", "benchmarks/clients/tasks", "--tasks", f"{CHOICE_TASK},{TEXT_TASK}"]
        words += ["--log_samples", "--output_path", name]
        run_client("lm_eval", *words, cwd=ROOT, scratch=folder)
        [results] = folder.glob("*/results_*.json")
        choices = [choice for question in responses(folder, CHOICE_TASK) for choice in question]
        return Evaluation(
            scores=json.loads(results.read_text())["results"][CHOICE_TASK],
            log_likelihoods=[float(log_likelihood) for log_likelihood, _ in choices],
            are_greedy=[is_greedy for _, is_greedy in choices],
            texts=[text for [text] in responses(folder, TEXT_TASK)],
        )


def responses(folder: Path, task: str) -> list[Any]:
    """In the order of the questions."""
    [path] = folder.glob(f"*/samples_{task}_*.jsonl")
    samples = [json.loads(line) for line in path.read_bytes().splitlines()]
    return [sample["filtered_resps"] for sample in sorted(samples, key=lambda sample: sample["doc_id"])]


def lm_eval(targets: Targets) -> None:
    with lamina_server(SMALL, "--dtype", "float32", "--kv-dtype", "float32") as server:
        # One attempt, because a retry would hide an error.
        arguments = f"model={SMALL},base_url={server.url}/v1/completions,num_concurrent=2,max_retries=1"
        ours = evaluate("local-completions", arguments)
    theirs = evaluate("hf", f"pretrained={SMALL},dtype=float32", "--device", "cpu")

    for metric in ("acc", "acc_norm"):
        served = ours.scores[f"{metric},none"]
        expected = theirs.scores[f"{metric},none"]
        targets.holds(f"{metric} is hf's, and neither 0 nor 1: {served:g} and {expected:g}", 0 < served == expected < 1)
    differences = [abs(own - other) for own, other in zip(ours.log_likelihoods, theirs.log_likelihoods, strict=True)]
    targets.at_most(f"largest difference of {len(differences)} log-likelihoods", max(differences), MAX_DIFFERENCE)
    targets.holds("the same choices are the greedy continuation", ours.are_greedy == theirs.are_greedy)
    unequal = [(own, other) for own, other in zip(ours.texts, theirs.texts, strict=True) if own != other]
    for own, other in unequal:
        print(f"    {own!r}, where hf has {other!r}")
    written = sum(map(bool, ours.texts))  # The model answers some questions with an end token at once.
    targets.holds(f"{len(ours.texts)} generated texts are hf's; {written} are not empty", written > 0 and not unequal)
