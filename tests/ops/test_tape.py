import pytest
import torch

from lamina import LaminaError, ops
from lamina.ops import native
from lamina.ops.dispatch import Op
from lamina.ops.recording import Recording

WEIGHT = torch.randn(9, 9, generator=torch.Generator().manual_seed(0))


@Op
def without_a_kernel(x):
    return x.cumsum(-1)


def test_a_replay_follows_its_buffers_through_native_and_python_ops(kernels):
    x, matrix = torch.randn(20, 9), ops.PackedWeight.of(WEIGHT)
    tape = Recording(kernels, [x])
    with tape.recording(live=2):
        y = ops.linear(without_a_kernel(ops.linear(ops.linear(x, matrix), matrix)), matrix, residual=x)
    for live in (20, 1, 7):
        x.normal_()
        tape.replay(live)
        expected = (x @ WEIGHT.T @ WEIGHT.T).cumsum(-1) @ WEIGHT.T + x
        torch.testing.assert_close(y[:live], expected[:live], rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("work", [lambda x: x + 1, torch.Tensor.clone, torch.Tensor.tolist, lambda x: x[:, [0, 2]]])
def test_tensor_work_outside_an_op_fails_the_recording(kernels, work):
    x = torch.ones(2, 9)
    with pytest.raises(RuntimeError, match="outside any op"), Recording(kernels, [x]).recording(2):
        work(x)


def test_a_replay_checks_its_indices_and_its_size_again(kernels):
    ids, table = torch.zeros(3, dtype=torch.int32), ops.PackedWeight.of(WEIGHT)
    tape = Recording(kernels, [ids])
    with tape.recording(3):
        ops.embedding(ids, table)
    ids[2] = 9
    tape.replay(2)
    with pytest.raises(ValueError, match="indices from 0 to 8"):
        tape.replay(3)
    with pytest.raises(ValueError, match="1 to 3 live tokens"):
        tape.replay(4)


def test_lamina_isa_forces_an_instruction_set(monkeypatch):
    monkeypatch.setenv("LAMINA_ISA", "portable")
    assert native.choose_kernels(1).isa == "portable"
    monkeypatch.setenv("LAMINA_ISA", "mmx")
    with pytest.raises(LaminaError, match="portable"):
        native.choose_kernels(1)
