"""What the kernels compile to, and the memory that they take, at the sizes of real models and with no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

without_gpu = pytest.importorskip("without_gpu", reason="it needs Triton")

PRODUCTS = {"linear_kernel", "experts_kernel"}


@pytest.fixture(scope="module")
def compilers(tmp_path_factory):
    """They run side by side."""
    folder = tmp_path_factory.mktemp("assembly")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(folder)}
    processes = {}
    for capability, what in {80: "models", 90: "models", 89: "trial"}.items():
        with (folder / f"{capability}.jsonl").open("w") as file:
            words = [sys.executable, without_gpu.__file__, what, str(capability)]
            processes[capability] = subprocess.Popen(words, env=environment, stdout=file), Path(file.name)
    yield processes
    for process, _ in processes.values():
        process.kill()
        process.wait()


def kernels_from(process, path):
    assert process.wait(timeout=900) == 0
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module", params=[80, 90])
def compiled(request, compilers):
    return request.param, kernels_from(*compilers[request.param])


def test_the_trial_fits_the_gpus_with_the_least_shared_memory(compilers):
    assert max(kernel["shared_bytes"] for kernel in kernels_from(*compilers[89])) <= without_gpu.GPUS[89].shared_memory


def test_every_kernel_compiles(compiled):
    capability, kernels = compiled
    needs_fp8 = set() if without_gpu.GPUS[capability].has_fp8 else {"quantize_tokens_kernel"}
    assert {kernel["name"] for kernel in kernels} == without_gpu.kernel_names() - needs_fp8


def test_none_spills_or_exceeds_shared_memory(compiled):
    capability, kernels = compiled
    limit = without_gpu.GPUS[capability].shared_memory
    assert [kernel for kernel in kernels if kernel["spilled_bytes"] or kernel["shared_bytes"] > limit] == []


def test_weights_the_cache_and_the_residual_stream_are_read_16_bytes_at_a_time(compiled):
    _, kernels = compiled
    names = PRODUCTS | {"attention_kernel", "index_scores_kernel", "add_norm_kernel", "epilogue_kernel"}
    # A router's few logits do not fill a vector for each thread.
    long_rows = [kernel for kernel in kernels if int(kernel["constants"].get("BLOCK", 1024)) >= 1024]
    assert [kernel for kernel in long_rows if kernel["name"] in names and not kernel["wide_loads"]] == []


def test_attention_and_products_of_several_tokens_use_the_tensor_cores(compiled):
    capability, kernels = compiled
    for kernel in kernels:
        constants = kernel["constants"]
        if kernel["name"] in ("attention_kernel", "index_scores_kernel"):
            assert kernel["tensor_cores"], kernel
        elif kernel["name"] in PRODUCTS and constants["BLOCK_M"] != "1" and constants["DTYPE"] != "fp32":
            assert kernel["tensor_cores"] == {80: "mma.sync", 90: "wgmma.mma_async"}[capability], kernel


def test_products_keep_the_subnormal_floats_that_codes_are_read_as(compiled):
    _, kernels = compiled
    assert [kernel for kernel in kernels if kernel["name"] in PRODUCTS and kernel["flushes_subnormals"]] == []


@pytest.mark.parametrize(("name", "layers"), [(without_gpu.V3, [5]), (without_gpu.V4, [2, 3])])
def test_a_prefills_memory_is_linear_in_the_prompt(name, layers):
    """8,193 tokens are the context of TensorRT-LLM's layer benchmark. Their scores alone would take 32 GiB in V3."""
    short, long = (without_gpu.scratch_bytes(name, layers, tokens) for tokens in (8193, 4 * 8193))
    assert short < 4 * 2**30
    assert long < 4.1 * short
