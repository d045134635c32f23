"""Whatever is wrong with a GGUF, it gets one error that names the file."""

import re
import struct

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from quantized import MAKERS

import lamina
from lamina.checkpoint.gguf.files import open_file

WHOLE = (MAKERS / "llama.gguf").read_bytes()
HEADER_BYTES = min(info.offset for _, info in open_file(str(MAKERS / "llama.gguf")).tensors.values())


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("gguf") / "model.gguf"


def replaced(old, new):
    assert len(old) == len(new)
    assert old in WHOLE
    return WHOLE.replace(old, new, 1)


def with_number(key, value):
    start = WHOLE.index(key) + len(key) + 4
    return WHOLE[:start] + struct.pack("<I", value) + WHOLE[start + 4 :]


def test_the_header_is_what_the_gguf_package_reads():
    for file in MAKERS.glob("*.gguf"):
        ours, theirs = open_file(str(file)), gguf.GGUFReader(file)
        assert ours.metadata == {key: own.contents() for key, own in theirs.fields.items() if key[:5] != "GGUF."}
        places = {name: (info.offset, info.nbytes, info.shape[::-1]) for name, (_, info) in ours.tensors.items()}
        assert places == {own.name: (own.data_offset, own.n_bytes, tuple(own.shape)) for own in theirs.tensors}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not a GGUF"),
        (b"version https://git-lfs.github.com/spec/v1\n", "not a GGUF"),
        (WHOLE[:4] + struct.pack(">I", 3) + WHOLE[8:], "big-endian"),
        (WHOLE[:8] + struct.pack("<Q", 2**60) + WHOLE[16:], "claims 1,152,.* tensors"),
        (WHOLE[:16] + struct.pack("<Q", 2**40) + WHOLE[24:], "claims .* keys"),
        (WHOLE[:24] + struct.pack("<Q", 2**62) + WHOLE[32:], "would run on"),
        (WHOLE[:8] + struct.pack("<QQQcIIQ", 0, 1, 1, b"k", 9, 8, 2**50), "elements in an array"),
        (WHOLE[:-40], "ends before"),
        (replaced(b"llama", b"mamba"), "the architecture 'mamba'"),
        (replaced(b"llama.block_count", b"llama.block_cOunt"), "lacks the key llama.block_count"),
        (with_number(b"llama.block_count", 2**31), "block_count 2,147,483,648"),
        (with_number(b"llama.block_count", 2), "lacks the tensor layers.1"),
        (with_number(b"llama.feed_forward_length", 13), r"gate_proj.weight as \[12, 16\]"),
        (with_number(b"llama.attention.head_count_kv", 0), "head_count_kv 0"),
        (replaced(b"blk.0.attn_v.bias", b"blk.0.attn_v.scal"), "blk.0.attn_v.scal"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_cause_is_named(path, content, cause):
    path.write_bytes(content)
    with pytest.raises(lamina.LaminaError, match=f"{re.escape(str(path))}.*{cause}"):
        lamina.load(path)


@given(st.integers(0, len(WHOLE) - 33))  # The last tensor is padded.
def test_a_file_that_is_cut_anywhere_is_refused(path, length):
    path.write_bytes(WHOLE[:length])
    with pytest.raises(lamina.LaminaError, match=re.escape(str(path))):
        lamina.load(path)


@settings(max_examples=300)
@given(st.sampled_from(sorted(MAKERS.glob("*.gguf"))), st.integers(0, 2**31))
def test_a_header_with_a_changed_byte_loads_or_is_refused(path, original, seed):
    content = bytearray(original.read_bytes())
    random = np.random.RandomState(seed)
    content[random.randint(HEADER_BYTES)] = random.choice([0, 1, 2, 7, 255])
    path.write_bytes(content)
    try:
        engine = lamina.load(path)
    except lamina.LaminaError:
        return
    assert engine.stats.weight_bytes < 2**20


def test_a_folder_or_a_missing_file_says_what_to_give(tmp_path):
    with pytest.raises(lamina.LaminaError, match=r"model\.gguf is missing"):
        lamina.load(tmp_path / "model.gguf")
    (tmp_path / "model.gguf").write_bytes(WHOLE)
    with pytest.raises(lamina.LaminaError, match=r"give the file, such as .*model\.gguf"):
        lamina.load(tmp_path)
