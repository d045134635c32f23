"""A reader for each format of weight file. It lists the file's tensors, and reads none of them."""

import json
import math
import mmap
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from lamina.checkpoint.source import StoredTensor
from lamina.errors import CheckpointError, first_line
from lamina.quant.fp8 import FP8

FLOAT_DTYPES = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
INTEGER_DTYPES = {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8}
SAFETENSORS_DTYPES = FLOAT_DTYPES | INTEGER_DTYPES | {"F8_E4M3": FP8, "F8_E8M0": torch.uint8}


def list_tensors(file: Path) -> dict[str, StoredTensor]:
    try:
        return _list_pickle(file) if file.suffix == ".bin" else _list_safetensors(file)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise damaged(file, first_line(error)) from None


def map_tensor(file: Path, offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Maps just this tensor, for as long as a view of it lives.

    The pages of a lasting map would stay resident beside the packed copy, and a map of the whole file would count
    against the process's limit on data.
    """
    count = math.prod(shape)
    if not count:
        return torch.empty(shape, dtype=dtype)
    lead = offset % mmap.ALLOCATIONGRANULARITY
    try:
        with file.open("rb") as stream:
            length = lead + count * dtype.itemsize
            memory = mmap.mmap(stream.fileno(), length, access=mmap.ACCESS_COPY, offset=offset - lead)
    except (OSError, ValueError) as error:
        raise damaged(file, first_line(error)) from None
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=lead).view(shape)


def damaged(file: Path | str, cause: str) -> CheckpointError:
    return CheckpointError(f"{file} is missing, truncated or damaged ({cause}); download it again")


def _list_safetensors(file: Path) -> dict[str, StoredTensor]:
    # The library checks the header against the file, but does not give the offsets.
    with safe_open(file, "numpy"), file.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        data_start = stream.tell()
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        # An unknown dtype keeps the file's word for it, for the error if the model asks for that tensor.
        dtype: Any = SAFETENSORS_DTYPES.get(entry["dtype"], entry["dtype"])
        shape = tuple(entry["shape"])
        read = partial(_read, file, data_start + entry["data_offsets"][0], shape, dtype)
        tensors[name] = StoredTensor(shape, dtype, read)
    return tensors


def _read(file: Path, offset: int, shape: tuple[int, ...], dtype: torch.dtype, index: Any) -> Tensor:
    return map_tensor(file, offset, shape, dtype)[index]


def _list_pickle(file: Path) -> dict[str, StoredTensor]:
    state = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    return {
        name: StoredTensor(tuple(tensor.shape), tensor.dtype, tensor.detach().__getitem__)
        for name, tensor in state.items()
    }
