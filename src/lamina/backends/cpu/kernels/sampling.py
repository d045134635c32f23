"""Sampling has no native kernel. It runs in NumPy, once the tape has computed the scores."""

from collections.abc import Sequence

from torch import Tensor

from lamina import ops
from lamina.backends.cpu.tape import KERNELS, Tape
from lamina.backends.reference import sampling


@KERNELS.register(ops.mask_scores)
def mask_scores(tape: Tape, scores: Tensor, allowed: Tensor) -> Tensor:
    tape.flush()
    return sampling.mask_scores(tape, scores, allowed)


@KERNELS.register(ops.sampling_weights)
def sampling_weights(tape: Tape, scores: Tensor, token_filter: ops.TokenFilter) -> Tensor:
    tape.flush()
    return sampling.sampling_weights(tape, scores, token_filter)


@KERNELS.register(ops.sample)
def sample(tape: Tape, rows: Sequence[Tensor], draws: Sequence[ops.Draw | None]) -> Tensor:
    tape.flush()
    return sampling.sample(tape, rows, draws)
