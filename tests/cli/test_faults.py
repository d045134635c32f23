"""Signals, full disks, closed pipes and a hub that is down, on real processes wherever that makes a difference."""

import json
import os
import pty
import resource
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from support import QUICK

from lamina.bench.generation_benchmark import GenerationBenchmark
from lamina.checkpoint.hub import TOKENIZER_FILES

LAMINA = [sys.executable, "-m", "lamina"]
RESULT = Path(__file__).parents[1] / "fixtures/bench-1.json"
# Signals itself once the new content is written, and before that replaces the old.
SIGNALLED_WHILE_WRITING = """import os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
os.fsync = lambda _: signal.raise_signal(int(sys.argv[1]))
from lamina.cli import main
sys.exit(main(sys.argv[2:]))"""


def run(words, **how):
    how = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "timeout": 120} | how
    return subprocess.run(list(map(str, words)), text=True, **how)


def limited(kind, most):
    return lambda: resource.setrlimit(kind, (most, most))


@pytest.fixture
def old(tmp_path):
    (tmp_path / "old.md").write_text("old")
    return tmp_path / "old.md"


@pytest.mark.parametrize(
    ("number", "word"), [(signal.SIGINT, "interrupted"), (signal.SIGTERM, "terminated"), (signal.SIGHUP, "terminated")]
)
def test_a_signal_ends_in_one_line_and_leaves_nothing_behind(old, number, word):
    done = run([sys.executable, "-c", SIGNALLED_WHILE_WRITING, int(number), "report", RESULT, "-o", old])
    assert (done.returncode, done.stderr) == (128 + number, f"lamina: {word}\n")
    assert (old.read_text(), list(old.parent.iterdir())) == ("old", [old])


def test_kill_9_leaves_the_old_file(old):
    done = run([sys.executable, "-c", SIGNALLED_WHILE_WRITING, 9, "report", RESULT, "-o", old])
    assert (done.returncode, old.read_text()) == (-9, "old")


def test_a_stopped_sweep_leaves_earlier_results_and_resumes_beside_them(llama, cli, tmp_path, monkeypatch):
    command, done, result = ("bench", llama.folder, *QUICK, "--batch-size", "1,2"), [], GenerationBenchmark.result

    def killed_once(cell):
        done.append(cell.shape.batch_size)
        if done == [1, 2]:
            signal.raise_signal(signal.SIGTERM)
        return result(cell)

    monkeypatch.setattr(GenerationBenchmark, "result", killed_once)
    (tmp_path / "saved.json").write_text(RESULT.read_text())
    assert cli(*command, status=143, saved=True) == json.loads(RESULT.read_text())
    assert [cell["settings"]["model"] for cell in cli(*command, saved=True)["cells"]] == [str(llama.folder)] * 2
    assert (done, [path.name for path in tmp_path.iterdir()]) == ([1, 2, 2], ["saved.json"])
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_disk_that_fills_up_leaves_the_old_file(old):
    done = run([*LAMINA, "report", RESULT, "-o", old], preexec_fn=limited(resource.RLIMIT_FSIZE, 100))
    assert (done.returncode, done.stderr.count("\n"), "cannot write" in done.stderr) == (2, 1, True)
    assert (old.read_text(), list(old.parent.iterdir())) == ("old", [old])


def test_a_disk_that_is_full_is_found_before_the_run(old):
    done = run([*LAMINA, "bench", old.parent, "--json", old], preexec_fn=limited(resource.RLIMIT_FSIZE, 0))
    assert (done.returncode, done.stderr.count("\n"), "cannot write" in done.stderr) == (2, 1, True)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="this system has no /dev/full")
def test_standard_output_on_a_full_disk():
    with Path("/dev/full").open("w") as full:
        done = run([*LAMINA, "report", RESULT], stdout=full)
    assert (done.returncode, done.stderr.count("\n"), "No space left" in done.stderr) == (2, 1, True)


@pytest.mark.parametrize(
    ("stream", "words", "status"),
    [
        ("stdout", ["--help"], 141),
        ("stdout", ["report", RESULT], 141),
        ("stdout", ["report", RESULT, "--format", "csv", "-o", "/dev/stdout"], 141),
        ("stderr", ["report", "missing.json"], 2),
    ],
)
def test_a_closed_pipe_ends_quietly(monkeypatch, stream, words, status):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    reader, writer = os.pipe()
    os.close(reader)
    done = run([*LAMINA, *words], **{stream: writer})
    os.close(writer)
    assert (done.returncode, done.stdout or done.stderr or "") == (status, "")


def test_standard_output_by_name_is_appended_to(old):
    with old.open("a") as log:
        run([*LAMINA, "report", RESULT, "--format", "md", "-o", "/dev/stdout"], stdout=log)
    assert old.read_text().startswith("old# Lamina report")


@pytest.mark.parametrize(
    "words",
    [
        "bench --prompts-file old.md --json old.md",
        "bench --json a.json --trace ./a.json",
        "eval --text old.md --json old.md",
        "layers --against old.md --json old.md",
        "plan --json {}/config.json",
    ],
)
def test_an_output_never_replaces_an_input(llama, cli, old, words):
    command, *flags = words.format(llama.folder).split()
    assert "would overwrite" in cli(command, llama.folder, *flags, status=2).err
    assert old.read_text() == "old"


@pytest.mark.parametrize("name", ["old.md/r.json", "r" * 300])
def test_an_impossible_output_is_refused_before_the_model_is_read(cli, old, name):
    assert "cannot write" in cli("bench", old.parent, "--json", name, status=2).err


def test_an_unreachable_hub_gets_one_line(tmp_path):
    with socket.socket() as closed:  # Bound and not listening, so it refuses, and nobody else can have the port.
        closed.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HUB_OFFLINE": "0", "no_proxy": "*"}
        environment = os.environ | hub | {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
        done = run([*LAMINA, "generate", "some/model", "--prompt", "a"], env=environment)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert "the connection" in done.stderr


def test_ctrl_c_does_not_wait_for_a_download(cli, tmp_path, monkeypatch):
    released, finished = threading.Event(), []

    def download(name, file, revision, token):
        if file != "config.json":
            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
            released.wait(30)
            finished.append(file)
        return tmp_path / file

    listing = SimpleNamespace(
        siblings=[SimpleNamespace(rfilename=name, size=1) for name in ("config.json", TOKENIZER_FILES[0])]
    )
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: listing)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    cli("generate", "some/model", "--prompt", "a", status=143)
    assert finished == []
    released.set()


@pytest.mark.parametrize("file", ["/dev/zero", "huge.txt"])
def test_an_endless_file_is_refused_under_a_memory_cap(tmp_path, file):
    with (tmp_path / "huge.txt").open("w") as sparse:
        sparse.truncate(2**33)
    words = [*LAMINA, "generate", "m", "--prompts-file", file]
    done = run(words, cwd=tmp_path, preexec_fn=limited(resource.RLIMIT_AS, 2**30))
    assert (done.returncode, "limit of 256 MiB" in done.stderr) == (2, True)


def test_progress_shows_on_a_terminal_and_not_in_a_pipe(llama, cli, monkeypatch):
    command = "generate", llama.folder, "--prompt", "a", "--prompt", "b", "--max-new-tokens", 2, "--jsonl"
    piped = cli(*command)
    screen, terminal = pty.openpty()
    with monkeypatch.context() as patch, os.fdopen(terminal, "w") as stream:
        patch.setenv("TERM", "xterm")
        patch.setattr(sys, "stderr", stream)
        assert cli(*command).out == piped.out
        print("end", file=stream, flush=True)
        shown = b""
        while b"end" not in shown:
            shown += os.read(screen, 2**16)
    os.close(screen)
    assert (piped.err, b"0 of 2" in shown, b"2 of 2" in shown) == ("", True, True)
