import json
from pathlib import Path

from lamina.bench import check

LOAD = "--num-requests", 6, "--warmup-requests", 2, "--output-length", 4


def test_every_rate_of_every_format_runs_and_shares_only_its_own_prefix(llama, cli):
    sharing = "--input-length", 160, "--prefix-length", 128, "--num-prefixes", 1
    sweep = "--request-rate", "50,inf", "--quant", "none,int8", "--max-batch-size", 1
    results = cli("bench", llama.folder, *LOAD, *sharing, *sweep, saved=True)
    assert [entry["settings"]["quant"] for entry in results["max_request_rates"]] == [None, "int8"]
    assert len(results["cells"]) == 4
    for cell in results["cells"]:
        rows = cell["requests"]
        assert cell["check"]["passed"]
        assert [row["output_tokens"] for row in rows] == [row["output_length"] for row in rows]
        assert len(cell["samples"]["step_times"]) == cell["metrics"]["output_tokens"] - 6
        assert sorted(row["cached_tokens"] // 64 for row in rows) == [0, 2, 2, 2, 2, 2]
    assert "TTFT by request rate: quant int8" in cli("report", "saved.json", "--format", "html").out


def test_a_length_that_does_not_fit_is_recorded_and_the_rest_run(mistral, cli):
    sweep = "--request-rate", 100, "--input-length", "200,16", "--max-cache-len", 64
    printed = cli("bench", mistral.folder, *LOAD, *sweep, "--json", "out.json").out
    too_long, fitting = json.loads(Path("out.json").read_text())["cells"]
    assert "too long" in too_long["error"]
    assert fitting["metrics"]["completed_requests"] == 6
    assert "not run: in 200" in printed


def test_a_wrong_model_fails_the_check(llama, cli, monkeypatch):
    reference_logits = check.reference_logits
    monkeypatch.setattr(check, "reference_logits", lambda *arguments: -reference_logits(*arguments))
    printed = cli("bench", llama.folder, *LOAD, "--request-rate", "inf", status=1).out
    assert "FAILED: the logits differ" in printed
    assert "check passed" not in printed
