"""One suite for every back end: each op against its oracle, and then the rest of the `Backend` interface."""

import time
from dataclasses import replace
from functools import partial

import pytest
import torch
from backends import op_cases, recurrent_cases  # noqa: F401
from backends.op_cases import CASES, assert_equal
from backends.target import WEIGHT_SCHEMES, Target
from guarded import POISON

from lamina import ops
from lamina.backends import create_backend
from lamina.backends.cpu import native
from lamina.backends.cpu.backend import CpuBackend
from lamina.backends.cuda.machine import Gpu
from lamina.backends.dispatch import KernelTable, MissingKernelError
from lamina.backends.reference.backend import ReferenceBackend
from lamina.backends.reference.weight import COMPONENT_ALIGNMENT
from lamina.config import Settings
from lamina.layers.rope import frequencies_by_length
from lamina.ops.op import composite_op
from lamina.ops.weight import WeightSpec
from lamina.quant.base import COMPONENTS
from lamina.utils import host


def cpu(isa):
    fastest = native.lib.compute_types(isa)[0]
    return Target(CpuBackend(isa=isa, threads=3, preferred_compute_type=fastest, strict=True))


def cuda(**changes):
    return create_backend(Settings(device="cuda")).clone(**changes)


def interpreted(gpu, dtype, static=False):
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("with a GPU, Triton's kernels are compiled")
    from lamina.backends.triton.interpreter import InterpreterBackend

    return Target(InterpreterBackend(gpu=gpu, weight_dtype=dtype, strict=True), static)


HOST_TARGETS = {
    "reference": lambda: Target(ReferenceBackend()),
    "reference static": lambda: Target(ReferenceBackend(), static=True),
    **{f"cpu {isa}": partial(cpu, isa) for isa in native.supported_isas()},
    # The first has no fp8 in its hardware, and so many multiprocessors that every sum is split. The second splits none.
    "triton float32": partial(interpreted, Gpu((8, 0), 16, 2**17), torch.float32, static=True),
    "triton bfloat16": partial(interpreted, Gpu((9, 0), 1, 2**17), torch.bfloat16),
}
GPU_TARGETS = {
    "cuda eager": lambda: Target(cuda()),
    "cuda static": lambda: Target(cuda(), static=True),
    "cuda bfloat16": lambda: Target(cuda(weight_dtype=torch.bfloat16)),
}

ALL_OPS = {value for value in vars(ops).values() if isinstance(value, ops.Op)} | {frequencies_by_length}
WITHOUT_CPU_KERNEL = {
    ops.activate,  # These three are parts of composite ops, which the CPU runs whole.
    ops.add,
    ops.gated_activation,
    ops.tap,  # It calls Python.
    frequencies_by_length,  # It may call Python, and runs once in a step.
}
WITHOUT_TRITON_KERNEL = {
    ops.quantize,  # These two only ever run on the host: as weights load, and for beam search.
    ops.sampling_weights,
    ops.mask_scores,  # It runs outside the step, on one row.
    ops.tap,
    frequencies_by_length,
}
GUARD_BYTES = 256  # The alignment that a weight may count on, too.


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    """At these sizes, PyTorch's threads would only wait for each other."""
    torch.default_generator.manual_seed(0)
    with host.torch_threads(1):
        yield


def with_fallbacks(target):
    return replace(target, backend=target.backend.clone(strict=False))


def test_every_op_has_a_case():
    assert {case.op.name for case in CASES} == {op.name for op in ALL_OPS}


def test_strict_mode_raises_for_exactly_the_ops_without_a_cpu_kernel(kernel_config):
    refused = set()
    for op, case in {case.op: case for case in CASES}.items():
        try:
            case.run(cpu(kernel_config.isa))
        except MissingKernelError as error:
            refused.add((op.name, str(error)))
    assert refused == {(op.name, f"{op.name} did not run on a kernel") for op in WITHOUT_CPU_KERNEL}


def test_strict_mode_raises_when_a_kernel_declines(kernel_config):
    with pytest.raises(MissingKernelError, match="attention"):
        op_cases.attention(cpu(kernel_config.isa), "float32", fused=False)


@composite_op
def norm_and_matmul(x, weight):
    return ops.matmul(ops.norm(x, None, None, 1e-2, False), weight)


class Suite:
    @pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
    def test_op(self, target, case):
        if case.op in (WITHOUT_TRITON_KERNEL if target.backend.attention_kernel == "triton" else WITHOUT_CPU_KERNEL):
            target = with_fallbacks(target)
        case.run(target)
        assert case.op in target.ops_run

    @pytest.mark.parametrize("options", [{"fused": False}, {"implicit_mask": False}, {"query_block": 2}], ids=str)
    def test_attention_options_change_no_result(self, target, options):
        op_cases.attention(with_fallbacks(target), "float32", window=op_cases.WINDOWS["sliding"], **options)

    @pytest.mark.parametrize("scheme_name", WEIGHT_SCHEMES)
    @pytest.mark.parametrize(
        ("out_features", "in_features", "num_matrices", "gated"),
        [(1, 1, 1, False), (2, 1, 2, True), (64, 256, 1, False), (67, 131, 2, False), (70, 17, 3, True)],
    )
    def test_a_weight_fills_its_bytes_and_unpacks_unchanged(
        self, target, scheme_name, out_features, in_features, num_matrices, gated
    ):
        rows = num_matrices * out_features
        codes = target.convert(torch.randn(rows, in_features), scheme_name).read(0, rows)
        # As a slice of a checkpoint may be: at an odd offset in its storage.
        codes = codes.map_rows(lambda part: torch.cat([part.flatten()[:1], part.flatten()])[1:].view(part.shape))
        weight = target.backend.create_weight(WeightSpec(codes.scheme, out_features, in_features, num_matrices, gated))
        weight.block_elements = 1  # The smallest blocks, so that there are several.
        nbytes = weight.nbytes
        loaded = []
        for filler in (0, POISON):
            memory = target.backend.allocate_weights(nbytes + 2 * GUARD_BYTES).fill_(filler)
            before, own, after = memory.split([GUARD_BYTES, nbytes, GUARD_BYTES])
            weight.load(own, codes.slice_rows)
            assert (torch.cat([before, after]) == filler).all()
            loaded.append(own.cpu())
        unwritten = (loaded[0] != loaded[1]).sum()
        assert unwritten < COMPONENT_ALIGNMENT * len(COMPONENTS)
        assert loaded[0][-1] == loaded[1][-1]

        expected = codes.dequantize().float()
        assert_equal(weight.dequantize(), expected)
        assert_equal(weight.dequantize(slice(rows // 2, rows)), expected[rows // 2 :])
        assert_equal(weight.dequantize(target.to_device(torch.tensor([rows - 1, 0, 0]))), expected[[-1, 0, 0]])

    def test_a_graph_follows_its_inputs(self, target):
        if not target.backend.can_capture:
            pytest.skip("it captures only with a compiler, which test_compiled.py covers")
        weight, matrix = target.random_weight("float32", 37, 21)
        x = target.to_device(torch.zeros(6, 21))
        residual = target.to_device(torch.zeros(6, 37))
        stages = [partial(ops.soft_cap, cap=2.0), partial(ops.linear, weight=weight, residual=residual)]
        graph = target.backend.capture(stages, [x, residual])
        for tokens in (2, 6, 1):
            new_x = torch.randn(6, 21)
            new_residual = torch.randn(6, 37)
            x.copy_(new_x)
            residual.copy_(new_residual)
            expected = 2 * torch.tanh(new_x.double() / 2) @ matrix.T + new_residual
            target.check(graph.replay(tokens)[:tokens], expected[:tokens], target.tolerance(weight))

    def test_a_composite_op_without_a_kernel_reaches_those_of_its_parts(self, target):
        weight, matrix = target.random_weight("float32", 37, 21)
        x = torch.randn(6, 21)
        dispatcher = target.backend.dispatcher(static=target.static)
        reached = []

        def spy(op, kernel, context, *args):
            reached.append(op)
            return kernel(context, *args) if kernel else op.reference(*args)

        spies = {op: partial(spy, op, dispatcher.kernels.get(op)) for op in (ops.norm, ops.matmul)}
        dispatcher.kernels = KernelTable(dispatcher.kernels | spies)
        with dispatcher.running():
            y = norm_and_matmul(target.to_device(x), weight)
        assert reached == [ops.norm, ops.matmul]
        target.check(y, op_cases.normalize(x.double(), 1e-2) @ matrix.T, target.tolerance(weight))

    def test_a_graph_of_a_composite_op_needs_no_fallback(self, target):
        if not target.backend.can_capture:
            pytest.skip("it captures only with a compiler, which test_compiled.py covers")
        weight, matrix = target.random_weight("float32", 37, 21)
        x = target.to_device(torch.zeros(6, 21))
        graph = target.backend.clone(strict=True).capture([partial(norm_and_matmul, weight=weight)], [x])
        for tokens in (2, 6):
            new_x = torch.randn(6, 21)
            x.copy_(new_x)
            expected = op_cases.normalize(new_x.double(), 1e-2) @ matrix.T
            target.check(graph.replay(tokens)[:tokens], expected[:tokens], target.tolerance(weight))

    def test_the_timer_counts_the_time_within_it(self, target):
        started = time.perf_counter()
        with target.backend.timer("sleep") as timer:
            time.sleep(0.02)
        seconds = timer.seconds
        assert 0.01 < seconds <= time.perf_counter() - started

    def test_the_memory_tracker_counts_what_is_held_and_the_peak(self, target):
        allocate = partial(torch.zeros, dtype=torch.uint8, device=target.backend.device)
        earlier = allocate(2**14)
        with target.backend.track_memory() as tracker:
            kept = allocate(2**12)
            earlier.view(2, -1).add_(1)  # Neither a view nor work in place allocates.
            allocate(2**13)
        assert tracker.held == kept.nbytes
        assert tracker.peak == kept.nbytes + 2**13


class TestOnHost(Suite):
    @pytest.fixture(params=HOST_TARGETS)
    def target(self, request):
        return HOST_TARGETS[request.param]()


class TestOnGpu(Suite):
    @pytest.fixture(params=GPU_TARGETS)
    def target(self, request, gpu):
        return GPU_TARGETS[request.param]()
