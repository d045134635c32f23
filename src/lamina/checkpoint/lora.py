"""PEFT's LoRA adapters, merged into a model's matrices as they are read."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from lamina.checkpoint.hub import ADAPTER_CONFIG, Location
from lamina.checkpoint.lazy import LazyTensor
from lamina.checkpoint.readers import FLOAT_DTYPES, list_tensors
from lamina.checkpoint.source import Indices, MatrixView, Normal, SourceWrapper, StoredTensor, TensorSource
from lamina.errors import CheckpointError, brief, notice
from lamina.quant import Unquantized
from lamina.utils.files.settings import read_json_settings

ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# A checkpoint and its adapter need not agree on these.
PREFIXES = re.compile(r"^((base_model|model|transformer|language_model)\.)*")
# An embedding's name, from the module that also holds the head.
EMBEDDING = re.compile(r"\b(model\.(language_model\.)?|transformer\.)?(embed_tokens|wte|word_embeddings)\.weight$")
# Each makes an adapter something other than a sum of the base model's weights and its own.
UNMERGEABLE_FIELDS = ("alora_invocation_tokens", "layer_replication", "use_qalora", "arrow_config")
PLAIN_INITS = (None, True, False, "gaussian", "eva", "orthogonal")  # Others, such as PiSSA, change the base model.


class Adapter:
    def __init__(self, location: Location) -> None:
        self.location = location
        path = location.folder / ADAPTER_CONFIG
        if not path.is_file():
            raise CheckpointError(f"{location.name} has no {ADAPTER_CONFIG}; give an adapter saved by PEFT")
        self._file = read_json_settings(path, ["peft_type", "init_lora_weights"], last_wins=True)
        self._fields = self._file.fields
        self._check_kind()
        if not self._weight_file():
            location.fetch_first_of(*ADAPTER_FILES)
        file = self._weight_file()
        if not file:
            raise CheckpointError(f"{location.name} has no {ADAPTER_FILES[0]}; add it, or download the adapter again")
        self._tensors = list_tensors(location.folder / file)
        self._unused = set(self._tensors)
        self.rename(lambda name: name)

    @property
    def base_model(self) -> str:
        name = self._fields.get("base_model_name_or_path")
        if not (name and isinstance(name, str)):
            raise CheckpointError(f"{self.location.name} names no base model; give that, with this one as adapter")
        return name

    @property
    def base_revision(self) -> str | None:
        return str(self._fields["revision"]) if self._fields.get("revision") else None

    def changes(self, module: str) -> bool:
        return any(name.startswith(f"{_plain(module)}.") for name in self._names)

    def has(self, name: str) -> bool:
        return _plain(name) in self._names

    def shape_of(self, name: str) -> tuple[int, ...]:
        return self._tensors[self._names[_plain(name)]].shape

    def open(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        own_name = self._names.get(_plain(name))
        stored = self._tensors.get(own_name or "")
        if stored is None or stored.shape != shape or stored.dtype not in FLOAT_DTYPES.values():
            found = f"has {own_name} as {list(stored.shape)}" if stored else f"lacks {name}"
            raise CheckpointError(
                f"{self.location.name} {found}, where floats of {list(shape)} are needed; "
                "check that the adapter was made for this model"
            )
        self._unused.discard(own_name or "")
        return stored

    def scale(self, name: str, rank: int) -> float:
        """Of the product that this tensor is a factor of."""
        module = self._names[_plain(name)].rpartition(".lora_")[0]
        try:
            patterns = self._fields.get("alpha_pattern") or {}
            matching = (alpha for key, alpha in patterns.items() if re.match(rf"(.*\.)?({key.lstrip('^')})$", module))
            alpha = float(next(matching, self._fields.get("lora_alpha", 8)))
        except (AttributeError, TypeError, ValueError, re.error):
            raise CheckpointError(f"{self._file.path} has a lora_alpha or alpha_pattern that is not valid") from None
        return alpha / (math.sqrt(rank) if self._fields.get("use_rslora") else rank)

    def rename(self, rename: Callable[[str], str]) -> None:
        self._names = {_plain(rename(_plain(name).replace(".base_layer.", "."))): name for name in self._tensors}

    def skip(self, is_skipped: Callable[[str], bool]) -> None:
        self._unused = {name for name in self._unused if not is_skipped(name)}

    def check_used(self, only_layers: Sequence[int] | None) -> None:
        """Refuses tensors that have found no place, unless they belong to layers that were left out."""
        for name in sorted(self._unused):
            layer = re.search(r"\.(?:layers|h)\.(\d+)\.", name)
            if not (layer and only_layers) or int(layer[1]) in only_layers:
                raise CheckpointError(
                    f"{self.location.name} has {name}, which Lamina cannot merge into this model; "
                    "check the base model, or merge it with PEFT's merge_and_unload"
                )

    def _weight_file(self) -> str | None:
        return next((name for name in ADAPTER_FILES if (self.location.folder / name).is_file()), None)

    def _check_kind(self) -> None:
        fields = self._fields
        problems = [name for name in UNMERGEABLE_FIELDS if fields.get(name)]
        if fields.get("peft_type") != "lora":
            problems.append("peft_type")
        if fields.get("init_lora_weights") not in PLAIN_INITS:
            problems.append("init_lora_weights")
        if problems:
            raise CheckpointError(
                f"{self._file.place(problems[0])}: {problems[0]} is {brief(fields.get(problems[0]))}, "
                "but only plain LoRA and DoRA can be merged; save the merged model with PEFT"
            )


class Merged(SourceWrapper):
    def __init__(self, source: TensorSource, adapter: Adapter) -> None:
        super().__init__(source)
        self._adapter = adapter
        self.keeps_dtypes = False  # A merged matrix is read in float32.
        self._has_noticed = False
        self._untie()

    def open(self, name: str, shape: tuple[int, ...], content: Normal | Indices) -> StoredTensor:
        stored = self.source.open(name, shape, content)
        return self._adapter.open(name, shape) if self._adapter.has(name) else stored

    def open_matrix(self, name: str, view: MatrixView) -> LazyTensor:
        adapter = self._adapter
        module = name.removesuffix(".weight")
        base = replace(self.source.open_matrix(self._aliases.get(name, name), view), names=(module,))
        if adapter.has(name):  # It was trained whole.
            stored = adapter.open(name, view.stored_shape)
            base = LazyTensor.of_floats(view.rows, view.columns, stored.dtype, partial(view.read, stored), base.names)
        if not (adapter.has(f"{module}.lora_A.weight") or adapter.has(f"{module}.lora_embedding_A")):
            return base
        if not isinstance(base.stored, Unquantized) and not self._has_noticed:
            self._has_noticed = True
            notice("the quantized matrices that the adapter changes become floats; quant makes them small again")
        change = self._low_rank_change(module, view)
        magnitude_name = f"{module}.lora_magnitude_vector"
        has_magnitudes = adapter.has(magnitude_name) and adapter.has(f"{module}.lora_A.weight")
        magnitudes = adapter.open(magnitude_name, (view.rows,)) if has_magnitudes else None

        def read(start: int, stop: int) -> Tensor:
            merged = base.read_floats(start, stop).float() + change(start, stop)
            if magnitudes:  # DoRA sets the length of each row.
                merged *= (magnitudes.read(slice(start, stop)).float() / merged.norm(dim=1))[:, None]
            return merged

        return LazyTensor.of_floats(view.rows, view.columns, torch.float32, read, base.names)

    def rename(self, rename: Callable[[str], str]) -> None:
        super().rename(rename)
        self._adapter.rename(rename)
        self._untie()

    def skip(self, is_skipped: Callable[[str], bool]) -> None:
        super().skip(is_skipped)
        self._adapter.skip(is_skipped)

    def _low_rank_change(self, module: str, view: MatrixView) -> Callable[[int, int], Tensor]:
        adapter = self._adapter
        is_embedding = not adapter.has(f"{module}.lora_A.weight")
        a_name, b_name = (f"{module}.lora_embedding_{x}" if is_embedding else f"{module}.lora_{x}.weight" for x in "AB")
        rank = max((1, *adapter.shape_of(a_name)[:1]))
        a = adapter.open(a_name, (rank, view.rows if is_embedding else view.columns))
        b = adapter.open(b_name, (view.columns if is_embedding else view.rows, rank))
        scale = adapter.scale(a_name, rank)

        def change(start: int, stop: int) -> Tensor:
            if is_embedding:
                return scale * a.read((slice(None), slice(start, stop))).float().T @ b.read(...).float().T
            return scale * b.read(slice(start, stop)).float() @ a.read(...).float()

        return change

    def _untie(self) -> None:
        """An adapter changes a tied embedding and head separately, so the head gets a name of its own."""
        self._aliases: dict[str, str] = {}
        for name in filter(EMBEDDING.search, self.source.names):
            head = EMBEDDING.sub("lm_head.weight", name)
            is_changed = self._adapter.changes(name.removesuffix(".weight")) or self._adapter.changes("lm_head")
            if is_changed and head not in self.source.names:
                self._aliases[head] = name
        self.names = {*self.source.names, *self._aliases}


def _plain(name: str) -> str:
    return PREFIXES.sub("", name)
