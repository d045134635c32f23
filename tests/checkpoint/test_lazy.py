"""Slicing, joining and transposing lazy tensors, against doing the same to the matrices that they stand for."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from quantized import GROUPED_SCHEMES, random_codes
from safetensors.torch import load_file, save_file
from support import EXACT, H100, ODD_SIZES, assert_matches, formats_of, random_prompts, write_checkpoint

import lamina
from lamina import ops
from lamina.backends.cuda.backend import CudaBackend
from lamina.checkpoint.joining import concat_rows
from lamina.checkpoint.lazy import LazyTensor, per_tensor_scale
from lamina.ops.weight import WeightSpec
from lamina.quant import FLOAT32, SCHEMES, Grouped, Unquantized, fp8

STORED_SCHEMES = [FLOAT32, Unquantized(dtype=torch.bfloat16), fp8.PER_ROW, *SCHEMES.values()]
ROWS = st.integers(1, 9)
COLUMNS = st.sampled_from([1, 16, 128, 256]) | st.integers(1, 400)


def stored_matrix(scheme, rows, columns, seed=0):
    """A lazy tensor that a checkpoint holds in this scheme, and its codes."""
    matrix = torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed))
    read_scale = per_tensor_scale(lambda: torch.tensor(0.037))  # Quantizing the values anew would not find this one.
    codes = scheme.quantize(matrix, read_scale(0, rows))

    def read(start, stop):
        return codes.slice_rows(start, stop)

    target = SCHEMES.get(scheme.name, scheme)
    return LazyTensor(rows, columns, scheme, read, target, read_scale if scheme.global_scale_range else None), codes


def draw_range(data, size, starts=None):
    start = data.draw(st.integers(0, size - 1) if starts is None else starts)
    return range(start, data.draw(st.integers(start + 1, size)))


def assert_holds(lazy, expected, data):
    """Whole, and in any block of rows."""
    assert (lazy.rows, lazy.columns) == expected.shape
    assert torch.equal(lazy.read_floats().float(), expected.float())
    rows = draw_range(data, lazy.rows)
    assert torch.equal(lazy.read_floats(rows.start, rows.stop).float(), expected[rows].float())
    assert lazy.read(rows.start, rows.stop).scheme == lazy.scheme


@pytest.mark.parametrize("scheme", STORED_SCHEMES, ids=lambda scheme: f"{scheme.name}-{scheme.group_size}")
@given(data=st.data(), rows=ROWS, columns=COLUMNS)
def test_any_chain_of_steps_keeps_the_values(scheme, data, rows, columns):
    lazy, codes = stored_matrix(scheme, rows, columns)
    expected = codes.dequantize()
    for step in data.draw(st.lists(st.sampled_from(["rows", "columns", "transpose"]), min_size=1, max_size=4)):
        if step == "rows":
            kept = draw_range(data, lazy.rows)
            lazy = lazy.slice_rows(kept)
            expected = expected[kept]
        elif step == "columns":
            kept = draw_range(data, lazy.columns)
            lazy = lazy.slice_columns(kept)
            expected = expected[:, kept]
        else:
            lazy = lazy.transposed()
            expected = expected.T
    assert lazy.scheme.name == scheme.name
    assert_holds(lazy, expected, data)


@given(data=st.data(), schemes=st.lists(st.sampled_from(STORED_SCHEMES), min_size=1, max_size=4), columns=COLUMNS)
def test_joining_keeps_the_values_and_widens_only_mixed_schemes(data, schemes, columns):
    parts = [stored_matrix(scheme, data.draw(ROWS), columns, seed) for seed, scheme in enumerate(schemes)]
    joined = concat_rows(*(lazy for lazy, _ in parts))
    expected = torch.cat([codes.dequantize() for _, codes in parts])
    assert joined.is_widened == (len({scheme.name for scheme in schemes}) > 1)
    if joined.is_widened:
        expected = expected.to(joined.scheme.dtype)
    assert_holds(joined, expected, data)


@given(data=st.data(), schemes=st.lists(st.sampled_from([*GROUPED_SCHEMES.values()]), min_size=1, max_size=3))
def test_grouped_codes_are_joined_and_cut_without_loss(data, schemes):
    kept = draw_range(data, 512, st.sampled_from(range(0, 512, 32)))
    parts = [random_codes(scheme, 3, 512, seed) for seed, scheme in enumerate(schemes)]
    joined = concat_rows(*(part.slice_columns(kept) for part in parts))
    expected = torch.cat([part.read_floats()[:, kept] for part in parts])
    torch.testing.assert_close(joined.read_floats(), expected, rtol=0, atol=1e-6 * expected.abs().max())
    has_common_codes = all(scheme.is_integer for scheme in schemes) or len({scheme.code for scheme in schemes}) == 1
    assert isinstance(joined.scheme, Grouped) == has_common_codes


@given(data=st.data(), columns=st.integers(1, 400), seed=st.integers(0, 99))
def test_any_share_of_a_matrix_in_activation_order_keeps_its_codes(data, columns, seed):
    groups = torch.randperm(columns, generator=torch.Generator().manual_seed(seed)) // 64
    lazy = random_codes(GROUPED_SCHEMES["int4-64"], 5, columns)
    stored = lazy.read(0, 5)
    expected = (stored.scheme.decode(stored.codes)[:, :columns] - stored.zeros[:, groups]) * stored.scales[:, groups]
    kept = draw_range(data, columns)
    share = lazy.in_activation_order(groups).slice_columns(kept)
    assert share.scheme.name == "int4"
    assert_holds(share, expected[:, kept], data)


def test_rows_split_into_equal_parts():
    matrix = torch.arange(36.0).view(12, 3)
    lazy = LazyTensor.of(matrix)
    assert torch.equal(torch.stack([part.read_floats() for part in lazy.split_rows(3)]), matrix.view(3, 4, 3))
    assert torch.equal(lazy.slice_rows(range(1, 3), size=4).read_floats(), matrix[4:])


@pytest.mark.parametrize("name", SCHEMES)
@given(data=st.data(), rows=ROWS, columns=COLUMNS)
def test_a_shard_is_quantized_in_groups_of_its_own_columns(name, data, rows, columns):
    scheme = SCHEMES[name]
    matrix = torch.randn(rows, columns, generator=torch.Generator().manual_seed(0))
    scales = torch.linspace(0.01, 0.02, rows)[:, None]
    has_scales = bool(scheme.global_scale_range) or data.draw(st.booleans())
    lazy = LazyTensor.of(matrix).to(scheme, (lambda start, stop: scales[start:stop]) if has_scales else None)
    kept_rows = draw_range(data, rows)
    kept_columns = draw_range(data, columns)
    actual = lazy.slice_rows(kept_rows).slice_columns(kept_columns).read(0, len(kept_rows))
    expected = scheme.quantize(matrix[kept_rows][:, kept_columns], scales[kept_rows] if has_scales else None)
    assert torch.equal(actual.dequantize(), expected.dequantize())


def test_a_transposed_matrix_keeps_its_global_scale():
    matrix = torch.randn(5, 20, generator=torch.Generator().manual_seed(0))
    lazy = LazyTensor.of(matrix).to(SCHEMES["nvfp4"], per_tensor_scale(lambda: torch.tensor(0.01)))
    expected = SCHEMES["nvfp4"].quantize(matrix.T, torch.full((20, 1), 0.01))
    assert torch.equal(lazy.transposed().read(0, 20).dequantize(), expected.dequantize())


@given(data=st.data(), schemes=st.lists(st.sampled_from([fp8.SCHEME, fp8.PER_ROW]), min_size=1, max_size=3))
def test_stored_fp8_codes_survive_slicing_and_joining(data, schemes):
    columns = data.draw(COLUMNS)
    group_edges = st.sampled_from(range(0, columns, fp8.SCHEME.group_size))
    kept_columns = draw_range(data, columns, group_edges if fp8.SCHEME in schemes else None)
    parts = []
    expected = []
    for seed, scheme in enumerate(schemes):
        lazy, codes = stored_matrix(scheme, 7, columns, seed)
        kept_rows = draw_range(data, 7)
        parts.append(lazy.slice_rows(kept_rows).slice_columns(kept_columns))
        expected.append(codes.codes[kept_rows][:, kept_columns])
    joined = concat_rows(*parts)
    assert torch.equal(joined.read(0, joined.rows).codes, torch.cat(expected))


def test_a_calibrated_scale_survives_joining_with_stored_codes():
    stored, codes = stored_matrix(fp8.PER_ROW, 3, 200)
    matrix = torch.randn(4, 200, generator=torch.Generator().manual_seed(1))
    calibrated = LazyTensor.of(matrix).to(fp8.SCHEME, per_tensor_scale(lambda: torch.tensor(0.5)))
    expected = torch.cat([codes.dequantize(), fp8.to_fp8(matrix / 0.5).float() * 0.5])
    assert torch.equal(concat_rows(stored, calibrated).read(0, 7).dequantize(), expected)


@pytest.mark.parametrize(("module", "scheme"), [("self_attn.k_proj", "fp8"), ("mlp.up_proj", "float32")])
def test_mixed_formats_are_multiplied_apart_or_widened_with_a_notice(tmp_path, caplog, module, scheme):
    oracle = write_checkpoint(tmp_path, **ODD_SIZES, attention_bias=True)
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    name = f"model.layers.1.{module}.weight"
    tensors[name] = fp8.to_fp8(tensors[name] / 0.01)
    tensors[name + "_scale"] = torch.tensor(0.01)
    save_file(tensors, tmp_path / "model.safetensors")
    oracle.get_parameter(name).data = tensors[name].float() * 0.01
    engine = lamina.load(tmp_path, **EXACT)
    assert_matches(engine, oracle, random_prompts(9))
    assert formats_of(engine)[f"model.layers.1.{module}"] == scheme
    assert ("gate_proj and up_proj: stored as float32" in caplog.text) == (scheme == "float32")


@pytest.mark.parametrize("stored", [fp8.SCHEME, fp8.PER_ROW], ids=["groups", "rows"])
def test_a_gpu_multiplies_floats_that_it_quantizes_joined_to_stored_fp8(stored):
    backend = CudaBackend(gpu=H100)  # On the CPU's memory.
    floats = LazyTensor.of(torch.randn(3, 300, generator=torch.Generator().manual_seed(1)))
    joined = concat_rows(floats.to(backend.weight_scheme("fp8")), stored_matrix(stored, 4, 300)[0])
    weight = backend.create_weight(WeightSpec(joined.scheme, joined.rows, joined.columns))
    weight.load(backend.allocate_weights(weight.nbytes), joined.read)
    actual = backend.call(ops.linear, torch.eye(300), weight).T  # fp8 holds these inputs exactly.
    torch.testing.assert_close(actual, joined.read_floats())
