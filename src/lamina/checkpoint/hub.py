"""Where a model's files are: a folder, or the hub's cache, filled on demand."""

import fnmatch
import os
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

from lamina.errors import CheckpointError, first_line
from lamina.utils.files.text import MAX_TEXT_BYTES, read_json

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # best first; each may be an index of shards instead
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "tiktoken.model")
SMALL_FILES = ["*config.json", "*token*.json", "*.index.json", "*.jinja", "*.tiktoken", "merges.txt", *TOKENIZER_FILES]
PARALLEL_DOWNLOADS = 4
LEAST_PATIENCE = 30  # seconds, for the hub's first answer


@dataclass(frozen=True)
class Location:
    name: str  # as the user gave it
    folder: Path
    on_hub: bool = False

    @property
    def has_tokenizer(self) -> bool:
        return any((self.folder / name).is_file() for name in TOKENIZER_FILES)

    def weight_files(self) -> list[Path]:
        """The files that should hold the weights, whether or not each shard is there. Empty if nothing names any."""
        for name in WEIGHT_FILES:
            index = self.folder / f"{name}.index.json"
            if (self.folder / name).is_file():
                return [self.folder / name]
            if index.is_file():
                return [self.folder / shard for shard in _shards(index)]
        return []

    @property
    def has_weights(self) -> bool:
        files = self.weight_files()
        return bool(files) and all(file.is_file() for file in files)

    def fetch_weights(self) -> None:
        if not self.on_hub or self.has_weights:
            return
        for name in WEIGHT_FILES:
            stem, suffix = name.split(".")
            _download(self.name, [name, f"{stem}-*.{suffix}", f"{stem}.{suffix}-*"], revision=self.folder.name)
            if self.has_weights:
                return


def locate(model: str | os.PathLike[str], with_code: bool = False) -> Location:
    """Finds a model's config and tokenizer. A whole copy in the hub's cache is used without asking the hub."""
    name = os.fspath(model)
    path = Path(name).expanduser()
    if name and path.is_dir():
        return Location(name, path)
    if path.is_file():
        raise CheckpointError(f"{name} is a file; give the folder that holds config.json and the weights")
    try:
        cached = hub.try_to_load_from_cache(name, "config.json")
    except HFValidationError:
        raise CheckpointError(f"{name!r} is neither a folder nor a hub id such as openai-community/gpt2") from None
    if isinstance(cached, str) and not with_code:
        location = Location(name, Path(cached).parent, on_hub=True)
        if location.has_weights and location.has_tokenizer:
            return location
    return Location(name, _download(name, SMALL_FILES + ["*.py"] * with_code), on_hub=True)


def is_config_alone(model: str) -> bool:
    """Whether the model is a folder with no trace of weights."""
    folder = Path(model).expanduser()
    return folder.is_dir() and not any(next(folder.glob(f"*.{suffix}*"), None) for suffix in ("safetensors", "bin"))


def _shards(index: Path) -> list[str]:
    weight_map = read_json(index, MAX_TEXT_BYTES).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
        raise CheckpointError(f"{index} has no weight_map from tensors to files; download it again")
    return sorted(set(weight_map.values()))


def _download(name: str, patterns: list[str], revision: str | None = None) -> Path:
    """File by file, because some mirrors of the hub lack the listing that `snapshot_download` asks for."""
    try:
        # Asked first because it is not retried: a download spends half a minute on a hub that is down.
        info = hub.model_info(name, revision=revision, timeout=max(LEAST_PATIENCE, constants.HF_HUB_ETAG_TIMEOUT))
        folder = Path(hub.hf_hub_download(name, "config.json", revision=revision)).parent
        listed = [file.rfilename for file in info.siblings or ()]
        wanted = {file for pattern in patterns for file in fnmatch.filter(listed, pattern) if "/" not in file}
        _for_each(sorted(wanted), lambda file: hub.hf_hub_download(name, file, revision=folder.name))
        return folder
    except GatedRepoError:
        raise CheckpointError(f"{name} is gated; request access on its hub page, then run `hf auth login`") from None
    except RepositoryNotFoundError:
        raise CheckpointError(
            f"{name} is neither a folder nor a model on the hub; check the name, or `hf auth login` if it is private"
        ) from None
    except Exception as error:  # The hub's client lets through whatever its HTTP library raises.
        raise CheckpointError(
            f"{name} is not a folder, and the hub did not supply it; check the name, the connection and the disk "
            f"({first_line(error)})"
        ) from None


def _for_each(files: list[str], download: Callable[[str], object]) -> None:
    """On daemon threads, so that Ctrl-C does not wait for gigabytes as it would with an executor's."""
    waiting, errors = deque(files), list[Exception]()

    def work() -> None:
        while not errors:
            try:
                file = waiting.popleft()
            except IndexError:
                return
            try:
                download(file)
            except Exception as error:
                errors.append(error)

    threads = [threading.Thread(target=work, daemon=True) for _ in range(PARALLEL_DOWNLOADS)]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        waiting.clear()
    if errors:
        raise errors[0]
