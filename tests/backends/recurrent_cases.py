"""The conformance suite's cases for recurrent layers. Each runs several steps, and takes some tokens back between."""

from dataclasses import replace

import torch
from backends.op_cases import ACTIVATIONS, NUM_SLOTS, case
from torch.nn.functional import softplus

from lamina import ops

DRAFTS = 2
LENGTH = 80
PREFILLS = [{2: range(70), 0: range(1)}, {0: range(1, 4), 2: range(68, 70), 3: range(19)}, {3: range(17, 18)}]
# A static step has no more than a draft for each sequence.
DECODES = [{2: range(3), 0: range(1)}, {0: range(1, 4), 2: range(1, 3), 3: range(2)}, {0: range(2, 3)}]


def steps(target):
    """Each one's batch, and the index of its tokens into [slots, LENGTH, ...]."""
    for spans in DECODES if target.static else PREFILLS:
        places = [(slot, position) for slot, span in spans.items() for position in span]
        yield target.batch(spans), tuple(torch.tensor(places).T)


def unwritten(target, *shape):
    return target.to_device(torch.full((NUM_SLOTS, *shape), torch.nan))


@case(ops.causal_conv, sizes={"odd": (4, 37), "wide": (3, 1030), "one tap": (1, 8)}, activation=["silu", "identity"])
def causal_conv(target, sizes, activation):
    size, channels = sizes
    x = torch.randn(NUM_SLOTS, LENGTH, channels + 3)[..., :channels]
    taps = torch.randn(size, channels)
    bias = torch.randn(channels) if activation == "silu" else None
    padded = torch.nn.functional.pad(x.double().mT, (size - 1, 0))
    expected = torch.conv1d(padded, taps.T[:, None].double(), None if bias is None else bias.double(), groups=channels)
    expected = ACTIVATIONS[activation](expected.mT)

    weights = ops.ConvWeights(target.to_device(taps), None if bias is None else target.to_device(bias), activation)
    history = unwritten(target, size + DRAFTS, channels)
    for batch, tokens in steps(target):
        target.check(target.run(ops.causal_conv, x[tokens], weights, history, batch), expected[tokens])


def scan(q, k, v, time_steps, betas, recurrence):
    """One head of one sequence, with the delta rule as a product of matrices."""
    decay_rate, bias, skip, shortest, longest = recurrence
    state = torch.zeros(k.shape[1], v.shape[1], dtype=torch.float64)
    outputs = []
    for token, time_step in enumerate(softplus(time_steps + bias).clamp(shortest, longest)):
        state = state * (-decay_rate * time_step).exp()
        query, key = q[token], k[token]
        if betas is None:
            state = state + time_step * key.outer(v[token])
        else:
            query, key = (part / (part @ part + 1e-6).sqrt() for part in (query, key))
            query = query / len(query) ** 0.5
            beta = betas[token].sigmoid()
            state = state - beta * key.outer(key) @ state + beta * key.outer(v[token])
        outputs.append(query @ state + skip * v[token])
    return torch.stack(outputs)


@case(ops.linear_attention, kind=["delta rule", "mamba"], dims={"odd": (11, 7), "wide": (16, 75)})
@case(ops.linear_attention, kind=["one key again and again"], dims={"odd": (11, 7)})
def linear_attention(target, kind, dims):
    key_dim, value_dim = dims
    heads = 2 if value_dim > 16 else 4
    q, k = torch.randn(2, NUM_SLOTS, LENGTH, heads // 2, key_dim)
    v = torch.randn(NUM_SLOTS, LENGTH, heads, value_dim)
    time_steps, betas = torch.randn(2, NUM_SLOTS, LENGTH, heads)
    rates, bias, skip = torch.rand(3, heads)
    limits = (0.5, 1.2) if kind == "mamba" else (0.0, 1e30)
    recurrence = ops.Recurrence(*map(target.to_device, (rates, bias, skip)), *limits)
    if kind != "mamba":
        recurrence = replace(recurrence, skip=None)
    if kind == "one key again and again":  # with nothing forgotten, which is the hardest case for the chunked form
        k, betas, time_steps = k[:, :1].expand_as(k), betas + 8, time_steps - 12

    expected = torch.empty(v.shape, dtype=torch.float64)
    for slot in range(NUM_SLOTS):
        for head in range(heads):
            inputs = q[slot, :, head // 2], k[slot, :, head // 2], v[slot, :, head], time_steps[slot, :, head]
            own_betas = None if kind == "mamba" else betas[slot, :, head].double()
            own = rates[head], bias[head], skip[head] if kind == "mamba" else 0, *limits
            expected[slot, :, head] = scan(*(part.double() for part in inputs), own_betas, own)

    states = unwritten(target, 1 + DRAFTS, heads, key_dim, value_dim)
    for batch, tokens in steps(target):
        inputs = q[tokens], k[tokens], v[tokens], time_steps[tokens], None if kind == "mamba" else betas[tokens]
        actual = target.run(ops.linear_attention, *inputs, recurrence, states, batch)
        target.check(actual, expected[tokens], target.tolerance())
