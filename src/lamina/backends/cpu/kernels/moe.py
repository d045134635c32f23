"""The router's top-k, and the fused MoE kernel, which sorts the tokens by expert."""

import torch
from torch import Tensor

from lamina import ops
from lamina.backends.cpu import native
from lamina.backends.cpu.kernels.linear import gated_epilogue, matmul_call
from lamina.backends.cpu.tape import KERNELS, Tape
from lamina.backends.cpu.weight import PanelWeight


@KERNELS.register(ops.route)
def route(
    tape: Tape, logits: Tensor, routing: ops.Routing, bias: Tensor | None, fixed_ids: Tensor | None
) -> tuple[Tensor, Tensor]:
    if routing.num_experts > native.lib.MAX_EXPERTS:
        return NotImplemented
    native.check(1 <= routing.top_groups <= routing.num_groups <= routing.num_experts, "an expert in every group")
    tokens = len(logits)
    topk_ids = tape.empty(tokens, routing.top_k, dtype=torch.int32)
    topk_weights = tape.empty(tokens, routing.top_k)
    call = native.lib.Route(
        logits=tape.address(logits, tokens, routing.num_experts),
        tokens=tokens,
        experts=routing.num_experts,
        top_k=routing.top_k,
        score=native.lib.Score[routing.scoring_function],
        bias=tape.address(bias, routing.num_experts),
        groups=routing.num_groups,
        top_groups=routing.top_groups,
        renormalize=routing.renormalize,
        scale=routing.scale,
        expert_scales=tape.address(routing.expert_scales, routing.num_experts),
        fixed_ids=tape.address(fixed_ids, tokens, routing.top_k, dtype=torch.int32),
        topk_ids=topk_ids.data_ptr(),
        topk_weights=topk_weights.data_ptr(),
    )
    tape.add(call)
    return topk_ids, topk_weights


@KERNELS.register(ops.experts)
def experts(
    tape: Tape, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, moe: ops.Experts, residual: Tensor | None = None
) -> Tensor:
    if not (isinstance(moe.gate_up, PanelWeight) and isinstance(moe.down, PanelWeight)):
        return NotImplemented
    tokens, hidden = x.shape
    top_k = topk_ids.shape[1]
    num_local = len(moe.local)
    native.check(moe.gate_up.spec.num_matrices == moe.down.spec.num_matrices == num_local, "a matrix for every expert")
    native.check(moe.down.width == hidden and not moe.down.spec.gated, "a down projection to the hidden size")
    offsets = tape.empty(num_local + 2, dtype=torch.int32)  # where each expert's sorted rows start
    sorted_rows = tape.empty(tokens, top_k, dtype=torch.int32)
    rows = tape.empty(tokens * top_k, hidden)  # the sorted inputs, and then the outputs
    intermediate = tape.empty(tokens * top_k, moe.gating.width)

    def by_expert(weight: ops.PackedWeight, bias: Tensor | None) -> dict[str, int]:
        return {"offsets": offsets.data_ptr(), "bias": tape.address(bias, num_local, weight.out_features)}

    epilogue = gated_epilogue(moe.gate_up, moe.gating) | by_expert(moe.gate_up, moe.gate_up_bias)
    gate_up, _gate_up_workspace = matmul_call(tape, rows, moe.gate_up, intermediate, epilogue)
    down, _down_workspace = matmul_call(tape, intermediate, moe.down, rows, by_expert(moe.down, moe.down_bias))
    out = tape.empty(tokens, hidden)
    call = native.lib.Experts(
        x=tape.address(x, tokens, hidden),
        tokens=tokens,
        top_k=top_k,
        topk_ids=tape.address(topk_ids, tokens, top_k, dtype=torch.int32),
        topk_weights=tape.address(topk_weights, tokens, top_k),
        first_expert=moe.local.start,
        weights_on_input=moe.weights_on_input,
        gate_up=gate_up,
        down=down,
        sorted=rows.data_ptr(),
        offsets=offsets.data_ptr(),
        sorted_rows=sorted_rows.data_ptr(),
        residual=tape.address(residual, tokens, hidden),
        out=out.data_ptr(),
    )
    tape.add(call)
    return out
