"""Recording a tape and replaying it."""

import pytest
import torch
from guarded import GuardedTape

from lamina import LaminaError, ops
from lamina.backends.cpu import native
from lamina.backends.cpu.recording import RecordedTape

MATRIX = torch.randn(9, 9, generator=torch.Generator().manual_seed(0))


@ops.Op
def without_a_kernel(x):
    return x.cumsum(-1)


@pytest.fixture
def weight(kernel_config):
    return GuardedTape(kernel_config).pack(MATRIX)


def test_a_replay_follows_its_buffers_through_native_and_python_ops(kernel_config, weight):
    x = torch.randn(20, 9)
    tape = RecordedTape(kernel_config, [x])
    with tape.recording(num_tokens=2):
        y = ops.linear(without_a_kernel(ops.linear(ops.linear(x, weight), weight)), weight, residual=x)
    for num_tokens in (20, 1, 7):
        x.normal_()
        tape.replay(num_tokens)
        expected = (x @ MATRIX.T @ MATRIX.T).cumsum(-1) @ MATRIX.T + x
        torch.testing.assert_close(y[:num_tokens], expected[:num_tokens], rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("work", [lambda x: x + 1, torch.Tensor.clone, torch.Tensor.tolist, lambda x: x[:, [0, 2]]])
def test_tensor_work_outside_an_op_fails_the_recording(kernel_config, work):
    x = torch.ones(2, 9)
    with pytest.raises(RuntimeError, match="outside any op"), RecordedTape(kernel_config, [x]).recording(2):
        work(x)


def test_a_replay_checks_its_indices_and_its_size_again(kernel_config, weight):
    ids = torch.zeros(3, dtype=torch.int32)
    tape = RecordedTape(kernel_config, [ids])
    with tape.recording(3):
        ops.embedding(ids, weight)
    ids[2] = 9
    tape.replay(2)
    with pytest.raises(ValueError, match="indices from 0 to 8"):
        tape.replay(3)
    with pytest.raises(ValueError, match="1 to 3 live tokens"):
        tape.replay(4)


def test_lamina_isa_forces_an_instruction_set(monkeypatch):
    monkeypatch.setenv("LAMINA_ISA", "portable")
    assert native.default_config(1).isa == "portable"
    monkeypatch.setenv("LAMINA_ISA", "mmx")
    with pytest.raises(LaminaError, match="portable"):
        native.default_config(1)
