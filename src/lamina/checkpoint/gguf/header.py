"""The header of a GGUF file: its metadata, and where its tensors are.

The gguf package's own reader takes seconds for a vocabulary, and believes whatever counts a file states.
"""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from lamina.checkpoint.readers import damaged
from lamina.errors import CheckpointError
from lamina.utils.numbers import round_up

ReadBytes = Callable[[int, int], bytes]  # from an offset and a count

MAGIC = b"GGUF"
VERSIONS = (2, 3)
DEFAULT_ALIGNMENT = 32
NUMBER_TYPES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
STRING_TYPE = 8
ARRAY_TYPE = 9
FIRST_READ = 2**22  # bytes; each later read doubles what has been read
MAX_HEADER_BYTES = 2**27
MAX_TENSORS = 2**16
MAX_KEYS = 2**16
MAX_ELEMENTS = 2**22  # of all the arrays together
MAX_DIMENSIONS = 4


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]  # as PyTorch has it: the columns last
    type: str  # such as "Q4_K"
    offset: int  # in the file
    row_bytes: int

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


def read_header(name: str, size: int, read: ReadBytes) -> Header:
    """Every tensor that it lists lies within the file's `size` bytes."""
    if size < len(MAGIC) or read(0, len(MAGIC)) != MAGIC:
        raise CheckpointError(
            f"{name} is not a GGUF file; if it should be, download it again, and otherwise give its model's folder"
        )
    parser = _Parser(name, size, read)
    version = parser.number("I")
    if version not in VERSIONS:
        raise CheckpointError(f"{name} is GGUF version {version}, or big-endian; use a little-endian one of version 3")
    num_tensors = parser.count("tensors", MAX_TENSORS)
    metadata = {parser.string(): parser.value(parser.number("I")) for _ in range(parser.count("keys", MAX_KEYS))}
    entries = [parser.tensor_entry() for _ in range(num_tensors)]
    alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise damaged(name, "its alignment is not a power of two")

    data_start = round_up(parser.position, alignment)
    tensors = {}
    for tensor_name, shape, type_number, offset in entries:
        if type_number not in GGML_QUANT_SIZES:
            raise CheckpointError(
                f"{name} has {tensor_name:.80} in the unknown type {type_number}; "
                "upgrade the gguf package, or use a file in another type, such as Q4_K_M"
            )
        block_size, block_bytes = GGML_QUANT_SIZES[type_number]
        if tensor_name in tensors or not shape or 0 in shape or shape[-1] % block_size or offset % alignment:
            raise damaged(name, f"the entry for {tensor_name:.80} is not valid")
        row_bytes = shape[-1] // block_size * block_bytes
        info = TensorInfo(shape, GGMLQuantizationType(type_number).name, data_start + offset, row_bytes)
        if info.offset + info.nbytes > size:
            raise damaged(name, f"it ends before {tensor_name:.80} does")
        tensors[tensor_name] = info
    return Header(metadata, tensors)


class _Parser:
    def __init__(self, name: str, size: int, read: ReadBytes) -> None:
        self.position = len(MAGIC)
        self._name = name
        self._size = size
        self._read = read
        self._buffer = b""
        self._elements_left = MAX_ELEMENTS

    def take(self, count: int) -> bytes:
        end = self.position + count
        if end > len(self._buffer):
            if end > min(self._size, MAX_HEADER_BYTES):
                raise damaged(self._name, f"its header would run on to byte {end:,}")
            have = len(self._buffer)
            self._buffer += self._read(have, min(self._size, max(end, 2 * have, FIRST_READ)) - have)
            if end > len(self._buffer):
                raise damaged(self._name, "it ends within its header")
        self.position = end
        return self._buffer[end - count : end]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def count(self, what: str, limit: int) -> int:
        count = self.number("Q")
        if count > min(limit, self._size):
            raise damaged(self._name, f"its header claims {count:,} {what}")
        return count

    def string(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == STRING_TYPE:
            return self.string()
        if kind != ARRAY_TYPE:
            return self.number(self._number_code(kind))
        kind = self.number("I")
        count = self.count("elements in an array", self._elements_left)
        self._elements_left -= count
        if kind == STRING_TYPE:
            return [self.string() for _ in range(count)]
        dtype = np.dtype(f"<{self._number_code(kind)}")
        return np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist()

    def tensor_entry(self) -> tuple[str, tuple[int, ...], Any, int]:
        name = self.string()
        dimensions = self.number("I")
        if dimensions > MAX_DIMENSIONS:
            raise damaged(self._name, f"its header gives {name:.80} {dimensions:,} dimensions")
        sizes = [self.number("Q") for _ in range(dimensions)]
        return name, tuple(reversed(sizes)), self.number("I"), self.number("Q")

    def _number_code(self, kind: int) -> str:
        if kind not in NUMBER_TYPES:
            raise damaged(self._name, f"its header has a value of the unknown type {kind}")
        return NUMBER_TYPES[kind]
