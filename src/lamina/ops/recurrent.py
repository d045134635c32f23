"""The ops of recurrent layers: a short convolution, and linear attention.

Both keep a ring for each slot, in which position p lives at offset p % capacity. A ring with room to spare can take
back its last tokens, as rejected drafts need. Nothing is read from before position 0, so a slot is never cleared.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import softplus

from lamina.ops.batch import ForwardBatch
from lamina.ops.op import Op
from lamina.ops.pointwise import ACTIVATIONS

NORM_EPS = 1e-6  # of the delta rule's queries and keys


@dataclass(frozen=True)
class ConvWeights:
    taps: Tensor  # [size, channels]; the last is the token's own
    bias: Tensor | None
    activation: str

    def apply(self, windows: Tensor) -> Tensor:
        """From [tokens, size, channels] to [tokens, channels]."""
        y = (windows * self.taps).sum(1)
        return ACTIVATIONS[self.activation](y if self.bias is None else y + self.bias)


@dataclass(frozen=True)
class Recurrence:
    """Each tensor is [value heads]. In a token's time step, a state decays by exp(-decay_rate * time_step)."""

    decay_rates: Tensor
    time_step_bias: Tensor
    skip: Tensor | None = None  # Mamba's D: so much of the value goes straight to the output.
    min_time_step: float = 0.0
    max_time_step: float = torch.finfo(torch.float32).max


@Op
def causal_conv(x: Tensor, weights: ConvWeights, history: Tensor, batch: ForwardBatch) -> Tensor:
    """Convolves each channel of [tokens, channels] along its sequence. `history` is [slots, capacity, channels]."""
    size = len(weights.taps)
    capacity = history.shape[1]
    outputs = []
    for span in batch.spans():
        start = span.positions.start
        stop = span.positions.stop
        new = x[span.tokens].float()
        earlier = torch.arange(start + 1 - size, start, device=x.device)
        past = torch.where(earlier[:, None] >= 0, history[span.slot, earlier % capacity], 0)
        outputs.append(weights.apply(torch.cat([past, new]).unfold(0, size, 1).mT))
        kept = torch.arange(max(start, stop - capacity), stop, device=x.device)
        history[span.slot, kept % capacity] = new[-len(kept) :]
    return torch.cat(outputs).to(x.dtype)


@Op
def linear_attention(
    q: Tensor,  # [tokens, key heads, key dim]
    k: Tensor,
    v: Tensor,  # [tokens, value heads, value dim]; adjacent value heads share a key head
    time_steps: Tensor,  # [tokens, value heads], before the bias and a softplus
    betas: Tensor | None,  # [tokens, value heads], before a sigmoid
    recurrence: Recurrence,
    states: Tensor,  # [slots, capacity, value heads, key dim, value dim]
    batch: ForwardBatch,
) -> Tensor:
    """For each token, state = decay * state + outer(k, update), and the output is q @ state.

    With `betas` it is the gated delta rule: q and k have unit length, and update = beta * (v - k @ decayed state).
    Without them it is Mamba-2, whose C, B and x are q, k and v: update = time_step * v.
    """
    inputs = ScanInputs.of(q, k, v, time_steps, betas, recurrence)
    capacity = states.shape[1]
    outputs = []
    for span in batch.spans():
        start = span.positions.start
        state = states[span.slot, (start - 1) % capacity] if start else torch.zeros_like(states[0, 0])
        for token, position in enumerate(span.positions, span.tokens.start):
            state, output = inputs.step(state, token)
            outputs.append(output)
            if position >= span.positions.stop - capacity:
                states[span.slot, position % capacity] = state
    return torch.stack(outputs).to(v.dtype)


@dataclass(frozen=True)
class ScanInputs:
    """`linear_attention`'s, ready to use: each is float32 [tokens, value heads, ...]."""

    q: Tensor
    k: Tensor
    v: Tensor
    decays: Tensor
    gains: Tensor  # of the updates
    is_delta_rule: bool
    skip: Tensor | None

    @classmethod
    def of(
        cls, q: Tensor, k: Tensor, v: Tensor, time_steps: Tensor, betas: Tensor | None, recurrence: Recurrence
    ) -> "ScanInputs":
        q, k = (part.float().repeat_interleave(v.shape[1] // part.shape[1], dim=1) for part in (q, k))
        time_steps = softplus(time_steps.float() + recurrence.time_step_bias)
        time_steps = time_steps.clamp(recurrence.min_time_step, recurrence.max_time_step)
        decays = torch.exp(-recurrence.decay_rates * time_steps)
        gains = time_steps
        if betas is not None:
            q, k = (part * torch.rsqrt(part.square().sum(2, keepdim=True) + NORM_EPS) for part in (q, k))
            q = q * q.shape[2] ** -0.5
            gains = betas.float().sigmoid()
        return cls(q, k, v.float(), decays, gains, betas is not None, recurrence.skip)

    def step(self, state: Tensor, tokens: int | slice) -> tuple[Tensor, Tensor]:
        """The next state and the output, for one token, or for several that each have a state of their own."""
        k = self.k[tokens][..., None]
        v = self.v[tokens]
        state = state * self.decays[tokens][..., None, None]
        update = v - (k * state).sum(-2) if self.is_delta_rule else v
        state = state + k * (self.gains[tokens][..., None] * update)[..., None, :]
        output = (self.q[tokens][..., None] * state).sum(-2)
        return state, output if self.skip is None else output + self.skip[:, None] * v
