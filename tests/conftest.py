import json
import os
from collections import namedtuple

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ.pop("QUANT_CONFIG", None)
os.environ.pop("LAMINA_BACKEND", None)

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported, which torch._dynamo does.

from hypothesis import settings
from stand_in import StandIn
from support import ODD_SIZES, write_checkpoint

from lamina.backends.cpu import native
from lamina.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

Tiny = namedtuple("Tiny", "folder model")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny Llama with a byte tokenizer. Shared: copy the folder before changing it."""
    folder = tmp_path_factory.mktemp("llama")
    return Tiny(folder, write_checkpoint(folder, tokenizer=True, **ODD_SIZES, max_position_embeddings=4096))


@pytest.fixture(scope="session")
def mistral(tmp_path_factory):
    """A tiny Mistral with a window of 8."""
    folder = tmp_path_factory.mktemp("mistral")
    return Tiny(folder, write_checkpoint(folder, "mistral", **ODD_SIZES, sliding_window=8))


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs a command in this process, in an empty folder. With `saved`, returns what it wrote with --json."""
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0, saved=False):
        capsys.readouterr()
        actual = main([*map(str, words), *["--json", "saved.json"] * saved])
        printed = capsys.readouterr()
        assert actual == status, printed.err + printed.out
        return json.loads((tmp_path / "saved.json").read_text()) if saved else printed

    return run


@pytest.fixture(params=["avx512", "avx2", "portable"])
def kernel_config(request):
    """Each instruction set, on three threads so that no size divides evenly."""
    assert native.lib, native.missing_reason
    if request.param not in native.supported_isas():
        pytest.skip(f"this CPU lacks {request.param}")
    return native.KernelConfig(request.param, threads=3)


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def gpu(request):
    """Runs a test on the stand-in, and on a real GPU where there is one."""
    if request.param == "stand-in":
        with StandIn().installed():
            yield
    elif torch.cuda.is_available():
        yield
    else:
        pytest.skip("there is no GPU")


@pytest.fixture
def stand_in(request):
    with StandIn(**getattr(request, "param", {})).installed() as installed:
        yield installed
