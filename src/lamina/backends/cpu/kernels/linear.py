"""GEMMs with a fused bias, activation and residual, and the embedding lookup, all on panels."""

from typing import Any

from torch import Tensor

from lamina import ops
from lamina.backends.cpu import native
from lamina.backends.cpu.kernels.structs import weight_struct
from lamina.backends.cpu.panels import K_BLOCK
from lamina.backends.cpu.tape import KERNELS, Tape
from lamina.backends.cpu.weight import PanelWeight
from lamina.utils.numbers import round_up


@KERNELS.register(ops.matmul)
@KERNELS.register(ops.linear)
def linear(
    tape: Tape,
    x: Tensor,
    weight: ops.PackedWeight,
    bias: Tensor | None = None,
    activation: str = "identity",
    residual: Tensor | None = None,
) -> Tensor:
    if not isinstance(weight, PanelWeight) or weight.spec.gated:
        return NotImplemented
    native.check(x.dim() == 2, "[tokens, inputs]")
    epilogue = {
        "bias": tape.address(bias, weight.out_features),
        "activation": native.lib.Activation[activation],
        "residual": tape.address(residual, len(x), weight.out_features),
    }
    return _add_matmul(tape, x, weight, epilogue)


@KERNELS.register(ops.gated_linear)
def gated_linear(tape: Tape, x: Tensor, weight: ops.PackedWeight, bias: Tensor | None, gating: ops.Gating) -> Tensor:
    if not isinstance(weight, PanelWeight):
        return NotImplemented
    native.check(x.dim() == 2 and weight.spec.gated, "[tokens, inputs], and a gate and an up row for every output")
    epilogue = gated_epilogue(weight, gating) | {"bias": tape.address(bias, weight.out_features)}
    return _add_matmul(tape, x, weight, epilogue)


@KERNELS.register(ops.grouped_linear)
def grouped_linear(tape: Tape, x: Tensor, weight: ops.PackedWeight) -> Tensor:
    if not isinstance(weight, PanelWeight) or weight.spec.gated:
        return NotImplemented
    native.check(x.dim() == 3, "[tokens, matrices, inputs]")
    return _add_matmul(tape, x, weight, {})


@KERNELS.register(ops.embedding)
def embedding(
    tape: Tape, ids: Tensor, table: ops.PackedWeight, scale: float = 1.0, residual: Tensor | None = None
) -> Tensor:
    if not isinstance(table, PanelWeight) or table.spec.gated or table.spec.input_order is not None:
        return NotImplemented
    tokens = len(ids)
    out = tape.empty(tokens, table.in_features)
    call = native.lib.Embedding(
        ids=tape.index_address(ids, tokens, table.out_features),
        tokens=tokens,
        weight=weight_struct(tape, table),
        scale=scale,
        residual=tape.address(residual, tokens, table.in_features),
        out=out.data_ptr(),
    )
    tape.add(call)
    return out


def gated_epilogue(weight: PanelWeight, gating: ops.Gating) -> dict[str, Any]:
    """Only the activation, for a weight that is not gated."""
    native.check(weight.width == gating.width, "a row, or a gate and an up row, for every output")
    return {
        "gated": weight.spec.gated,
        "activation": native.lib.Activation[gating.activation],
        "limit": gating.limit or 0.0,
        "up_offset": gating.up_offset,
    }


def matmul_call(
    tape: Tape, x: Tensor, weight: PanelWeight, out: Tensor, epilogue: dict[str, Any]
) -> tuple[Any, Tensor]:
    """The call, and its workspace, which must be held until the call is on the tape."""
    workspace = tape.empty(*x.shape[:-1], round_up(weight.spec.columns, K_BLOCK))
    call = native.lib.Linear(
        x=tape.address(x, *x.shape[:-1], weight.in_features, strided=x.dim() - 1),
        tokens=len(x),
        x_stride=x.stride(0),
        groups=weight.spec.num_matrices,
        x_group_stride=x.stride(-2),
        weight=weight_struct(tape, weight),
        compute_type=native.lib.ComputeType[tape.config.compute_type],
        batch_invariant=tape.config.batch_invariant,
        out=out.data_ptr(),
        width=weight.width,
        workspace=workspace.data_ptr(),
        **epilogue,
    )
    return call, workspace


def _add_matmul(tape: Tape, x: Tensor, weight: PanelWeight, epilogue: dict[str, Any]) -> Tensor:
    native.check(x.shape[1:-1].numel() == weight.spec.num_matrices, "an input for every matrix")
    out = tape.empty(*x.shape[:-1], weight.width)
    call, _workspace = matmul_call(tape, x, weight, out, epilogue)
    tape.add(call)
    return out
