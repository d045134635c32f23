"""Where a model's files are: a folder, or the hub's cache, filled on demand."""

import fnmatch
import os
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

from lamina.errors import CheckpointError, first_line
from lamina.utils.files.json_text import read_json
from lamina.utils.files.text import MAX_TEXT_BYTES

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in order of preference; each may be sharded
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "tiktoken.model")
SMALL_FILES = ["*config.json", "*token*.json", "*.index.json", "*.jinja", "*.tiktoken", "merges.txt", *TOKENIZER_FILES]
SMALL_FILES += ["chat_template.json", "additional_chat_templates/*.jinja"]
MIN_HUB_TIMEOUT = 30  # seconds


@dataclass(frozen=True)
class Location:
    name: str  # as the user gave it
    folder: Path
    on_hub: bool = False

    @property
    def has_tokenizer(self) -> bool:
        return any((self.folder / name).is_file() for name in TOKENIZER_FILES)

    def weight_files(self) -> list[Path]:
        """The single weight file, or the shards that the index lists, downloaded or not. Empty if neither exists."""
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
    """Finds a model's config and tokenizer. A complete copy in the hub's cache is used without asking the hub."""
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
    patterns = [*SMALL_FILES, "*.py"] if with_code else SMALL_FILES
    return Location(name, _download(name, patterns), on_hub=True)


def is_config_alone(model: str) -> bool:
    """Whether the model is a local folder with no weight file and no index of shards."""
    folder = Path(model).expanduser()
    return folder.is_dir() and not any(folder.glob("*.safetensors*")) and not any(folder.glob("*.bin*"))


def _shards(index: Path) -> list[str]:
    weight_map = read_json(index, MAX_TEXT_BYTES).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
        raise CheckpointError(f"{index} has no weight_map from tensors to files; download it again")
    return sorted(set(weight_map.values()))


def _download(name: str, patterns: list[str], revision: str | None = None) -> Path:
    """Downloads the matching files, and returns the snapshot's folder.

    Not `snapshot_download`: on Ctrl-C it waits for its worker threads to finish their files, which may be gigabytes.
    """
    try:
        # This call is not retried, so it fails at once if the hub is down. A download would retry for half a minute.
        info = hub.model_info(name, revision=revision, timeout=max(MIN_HUB_TIMEOUT, constants.HF_HUB_ETAG_TIMEOUT))
        folder = Path(hub.hf_hub_download(name, "config.json", revision=revision)).parent
        commit = folder.name
        for file in sorted(sibling.rfilename for sibling in info.siblings or ()):
            if any(file.count("/") == pattern.count("/") and fnmatch.fnmatch(file, pattern) for pattern in patterns):
                hub.hf_hub_download(name, file, revision=commit)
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
