"""When a GPU runs Triton's kernels, and what a user is told when it does not."""

import sys

import pytest
from support import EXACT, assert_matches, core_of, random_prompts

import lamina
from lamina import ops
from lamina.backends.triton import selection

without_gpu = pytest.importorskip("without_gpu", reason="it needs Triton")
trial = pytest.importorskip("lamina.backends.triton.trial")
KERNELS = pytest.importorskip("lamina.backends.triton.dispatcher").KERNELS

INTERPRETED = pytest.mark.parametrize("stand_in", [{"kernels": "triton"}], indirect=True)


@pytest.fixture
def untried(monkeypatch, stand_in):
    """As in a new process, with LAMINA_BACKEND unset."""
    monkeypatch.delenv("LAMINA_BACKEND", raising=False)
    stand_in.calls.clear()
    monkeypatch.setattr(selection, "_obstacle", selection._obstacle.__wrapped__)


def kernels_of(llama):
    engine = lamina.load(llama.folder, device="cuda", **EXACT)
    assert_matches(engine, llama.model, random_prompts(3), max_new_tokens=2)
    return core_of(engine).loaded.backend.attention_kernel


@INTERPRETED
@pytest.mark.usefixtures("untried")
def test_they_run_after_a_trial_of_every_one(llama, stand_in, caplog):
    assert kernels_of(llama) == "triton"
    assert without_gpu.kernel_names() <= set(stand_in.calls)
    assert not caplog.text


@INTERPRETED
@pytest.mark.usefixtures("untried")
@pytest.mark.parametrize("factor", [1.1, float("nan")])
def test_a_kernel_that_disagrees_leaves_pytorch_to_run(llama, monkeypatch, caplog, factor):
    kernel = KERNELS[ops.embedding]
    monkeypatch.setitem(KERNELS, ops.embedding, lambda *args: kernel(*args) * factor)
    assert kernels_of(llama) == "pytorch"
    assert "without Triton's kernels: in a trial, a product in bfloat16 came out wrong" in caplog.text


@pytest.mark.usefixtures("untried")
def test_so_does_one_that_fails_unless_the_user_insists(llama, monkeypatch, caplog):
    def fail(backend):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(trial, "find_disagreement", fail)
    assert kernels_of(llama) == "pytorch"
    assert "they failed in a trial (Failed to find C compiler" in caplog.text
    monkeypatch.setenv("LAMINA_BACKEND", "triton")
    with pytest.raises(lamina.LaminaError, match="LAMINA_BACKEND is triton, but they failed"):
        kernels_of(llama)


@pytest.mark.usefixtures("untried")
def test_without_triton_pytorch_runs_and_says_so(llama, monkeypatch, caplog):
    for name in [name for name in sys.modules if name.startswith("lamina.backends.triton.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setitem(sys.modules, "triton.language", None)
    assert kernels_of(llama) == "pytorch"
    assert "without Triton's kernels: Triton does not import" in caplog.text


@pytest.mark.usefixtures("untried")
@pytest.mark.parametrize("stand_in", [{"capability": (7, 5)}], indirect=True)
def test_an_old_gpu_is_told_why(llama, caplog):
    assert kernels_of(llama) == "pytorch"
    assert "compute capability 8.0" in caplog.text


@pytest.mark.parametrize(
    ("value", "settings", "message"),
    [
        ("trition", {}, "use triton or pytorch"),
        ("triton", {}, "needs device cuda, or TRITON_INTERPRET=1"),
        ("triton", {"mode": "inductor"}, "mode inductor runs PyTorch's ops"),
    ],
)
def test_a_choice_that_cannot_hold_is_refused(llama, monkeypatch, value, settings, message):
    monkeypatch.setenv("LAMINA_BACKEND", value)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(lamina.LaminaError, match=message):
        lamina.load(llama.folder, **settings)
