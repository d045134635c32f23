"""A reader for each format of weight file. It lists the file's tensors, and reads none of them."""

import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lamina.checkpoint.source import StoredTensor
from lamina.errors import CheckpointError, first_line
from lamina.quant.fp8 import FP8

FLOAT_DTYPES = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
INTEGER_DTYPES = {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8}
SAFETENSORS_DTYPES = FLOAT_DTYPES | INTEGER_DTYPES | {"F8_E4M3": FP8}


def list_tensors(file: Path) -> dict[str, StoredTensor]:
    try:
        return _list_pickle(file) if file.suffix == ".bin" else _list_safetensors(file)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise _damaged(file, error) from None


def _list_safetensors(file: Path) -> dict[str, StoredTensor]:
    tensors = {}
    with safe_open(file, "pt") as opened:
        for name in opened.keys():  # noqa: SIM118
            header = opened.get_slice(name)
            # An unknown dtype keeps the file's word for it, for the error if the model asks for that tensor.
            dtype: Any = SAFETENSORS_DTYPES.get(header.get_dtype(), header.get_dtype())
            tensors[name] = StoredTensor(tuple(header.get_shape()), dtype, partial(_read_safetensors, file, name))
    return tensors


def _read_safetensors(file: Path, name: str, index: Any) -> Tensor:
    # Mapped anew for each part: the pages of a lasting map would stay resident, beside the packed copy.
    try:
        with safe_open(file, "pt") as opened:
            return opened.get_tensor(name)[index]
    except (SafetensorError, OSError) as error:
        raise _damaged(file, error) from None


def _list_pickle(file: Path) -> dict[str, StoredTensor]:
    state = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    return {
        name: StoredTensor(tuple(tensor.shape), tensor.dtype, tensor.detach().__getitem__)
        for name, tensor in state.items()
    }


def _damaged(file: Path, error: Exception) -> CheckpointError:
    return CheckpointError(f"{file} is missing, truncated or damaged ({first_line(error)}); download it again")
