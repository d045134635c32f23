"""Writes a checkpoint in compressed-tensors' format, a shard at a time."""

import json
import re
import shutil
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import pad

from lamina.checkpoint.hub import Location
from lamina.errors import FileError, first_line
from lamina.quant import Grouped, QuantizedTensor, Scheme
from lamina.quant.fp8 import FP8
from lamina.quant.grouped import pack_nibbles
from lamina.utils.files.json_text import read_json
from lamina.utils.files.text import MAX_SETTINGS_BYTES

SHARD_BYTES = 2 * 10**9
EXPERT = re.compile(r"\.experts\.\d+\.")
# The files beside the weights that still hold: the tokenizer's, the templates, a processor's, and the licence.
COPIED_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "LICENSE*", "additional_chat_templates/*.jinja")


class CompressedTensorsWriter:
    def __init__(self, folder: Path) -> None:
        self.nbytes = 0  # of the tensors
        self._folder = folder
        self._shard: dict[str, Tensor] = {}
        self._shards: list[list[str]] = []  # the names in each that has been written
        self._targets: dict[tuple[str, Scheme, bool], list[str]] = defaultdict(list)  # by format, scheme and is_expert

    def add_tensor(self, name: str, tensor: Tensor) -> None:
        if self._shard and tensor.nbytes + sum(other.nbytes for other in self._shard.values()) > SHARD_BYTES:
            self._write_shard()
        self._shard[name] = tensor.clone(memory_format=torch.contiguous_format)
        self.nbytes += tensor.nbytes

    def add_matrix(self, module: str, matrix: QuantizedTensor) -> None:
        layout, tensors = _tensors_of(matrix)
        for name, tensor in tensors.items():
            self.add_tensor(f"{module}.{name}", tensor)
        self._targets[layout, matrix.scheme, bool(EXPERT.search(module))].append(module)

    def add_tied_table(self, embedding: str, head: str, matrix: QuantizedTensor) -> None:
        """transformers ties only tensors named "weight". So the codes are not packed, and both have the scales."""
        assert matrix.scales is not None
        self.add_tensor(f"{embedding}.weight", (matrix.codes ^ 128).view(torch.int8))
        for module in (embedding, head):
            self.add_tensor(f"{module}.weight_scale", matrix.scales)
            self._targets["naive-quantized", matrix.scheme, False].append(module)

    def finish(self, original: Location) -> None:
        self._write_shard()
        self._name_shards()
        for file in {file for pattern in COPIED_FILES for file in original.folder.glob(pattern)}:
            if file.is_file() and not file.name.endswith(".index.json"):
                copy = self._folder / file.relative_to(original.folder)
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(file, copy)
        config = read_json(original.folder / "config.json", MAX_SETTINGS_BYTES)
        config.pop("auto_map", None)  # The checkpoint's own code is not copied, and transformers has the family.
        config["quantization_config"] = self._quantization_config()
        (self._folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")

    def _write_shard(self) -> None:
        path = self._folder / f"{len(self._shards)}.partial"
        try:
            save_file(self._shard, path, metadata={"format": "pt"})
        except SafetensorError as error:
            raise FileError(f"cannot write the weights: {first_line(error)}; free some space") from None
        path.chmod(self._folder.stat().st_mode & 0o666)  # The library leaves it readable by its owner alone.
        self._shards.append(list(self._shard))
        self._shard = {}

    def _name_shards(self) -> None:
        count = len(self._shards)
        weight_map: dict[str, str] = {}
        for index, names in enumerate(self._shards):
            file = "model.safetensors" if count == 1 else f"model-{index + 1:05}-of-{count:05}.safetensors"
            (self._folder / f"{index}.partial").rename(self._folder / file)
            weight_map |= dict.fromkeys(names, file)
        if count > 1:
            index_file = {"metadata": {"total_size": self.nbytes}, "weight_map": weight_map}
            (self._folder / "model.safetensors.index.json").write_text(json.dumps(index_file, indent=2) + "\n")

    def _quantization_config(self) -> dict[str, Any]:
        groups = []
        # For the experts, transformers takes the first group whose patterns say "experts", as "shared_experts" does.
        for (layout, scheme, is_expert), modules in sorted(self._targets.items(), key=lambda item: not item[0][2]):
            targets = [rf"re:.*{EXPERT.pattern}\w+$"] if is_expert else [_target(module) for module in modules]
            groups.append({"targets": targets, "format": layout, "weights": _arguments_of(scheme)})
        layouts = {group["format"] for group in groups}
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": [],
        }


def _target(module: str) -> str:
    """transformers names Nemotron-H's backbone, and a multimodal checkpoint's text model, otherwise than files do."""
    if module.startswith("backbone."):
        return rf"re:(backbone|model){re.escape(module.removeprefix('backbone'))}$"
    inner = re.sub(r"^(model\.)?language_model\.(model\.)?", "", module)
    if inner == module:
        return module
    return r"re:(.*\.)?lm_head$" if inner == "lm_head" else rf"re:.*language_model\.(model\.)?{re.escape(inner)}$"


def _tensors_of(matrix: QuantizedTensor) -> tuple[str, dict[str, Tensor]]:
    """The name of its format, and its module's tensors."""
    assert matrix.scales is not None
    if not isinstance(matrix.scheme, Grouped):
        return "float-quantized", {"weight": matrix.codes.view(FP8), "weight_scale": matrix.scales}
    if matrix.global_scales is not None:
        scales = {"weight_scale": matrix.scales.view(FP8), "weight_global_scale": 1 / matrix.global_scales[0]}
        return "nvfp4-pack-quantized", {"weight_packed": matrix.codes} | scales
    tensors = {
        "weight_packed": _as_words(matrix.codes),
        "weight_scale": matrix.scales,
        "weight_shape": torch.tensor([len(matrix.codes), matrix.columns]),
    }
    if matrix.zeros is not None:
        tensors["weight_zero_point"] = _as_words(pack_nibbles(matrix.zeros.T)).T
    return "pack-quantized", tensors


def _as_words(codes: Tensor) -> Tensor:
    return pad(codes, (0, -codes.shape[1] % 4)).flatten().clone().view(torch.int32).view(len(codes), -1)


def _arguments_of(scheme: Scheme) -> dict[str, Any]:
    arguments: dict[str, Any] = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "channel"}
    if isinstance(scheme, Grouped):
        kind = "int" if scheme.is_integer else "float"
        arguments |= {"num_bits": scheme.bits, "type": kind, "symmetric": not scheme.has_zeros}
        if scheme.group_size:
            arguments |= {"strategy": "group" if scheme.is_integer else "tensor_group", "group_size": scheme.group_size}
    return arguments
