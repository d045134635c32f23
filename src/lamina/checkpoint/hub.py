"""Where a model's files are: a folder, or the hub's cache, filled on demand."""

import fnmatch
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import build_hf_headers, validate_repo_id

from lamina.errors import CheckpointError, first_line
from lamina.utils.files.json_text import read_json
from lamina.utils.files.text import MAX_TEXT_BYTES

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in order of preference; each may be sharded
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "tiktoken.model")
SMALL_FILES = ["*config.json", "*token*.json", "*.index.json", "*.jinja", "*.tiktoken", "merges.txt", *TOKENIZER_FILES]
SMALL_FILES += ["chat_template.json", "additional_chat_templates/*.jinja"]
MIN_HUB_TIMEOUT = 30  # seconds
ADAPTER_CONFIG = "adapter_config.json"


class HubUnavailableError(CheckpointError):
    """The hub did not answer, or is switched off."""


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        try:
            validate_repo_id(self.name)
        except HFValidationError:
            raise CheckpointError(
                f"{self.name!r} is neither a folder nor a hub id such as openai-community/gpt2"
            ) from None

    def cached_snapshot(self) -> Path | None:
        """The revision's folder in the hub's cache, with whichever files have been downloaded."""
        try:
            folder = hub.snapshot_download(self.name, revision=self.revision, local_files_only=True, allow_patterns=[])
        except (LocalEntryNotFoundError, OSError):
            return None
        return Path(str(folder))

    def file_sizes(self) -> dict[str, int]:
        # This call is not retried, so it fails at once if the hub is down. A download would retry for half a minute.
        timeout = max(MIN_HUB_TIMEOUT, constants.HF_HUB_ETAG_TIMEOUT)
        with self._explaining_errors():
            info = hub.model_info(
                self.name, revision=self.revision, token=self.token, timeout=timeout, files_metadata=True
            )
        return {sibling.rfilename: sibling.size or 0 for sibling in info.siblings or ()}

    def download(self, file: str, commit: str | None = None) -> Path:
        """Not `snapshot_download`: on Ctrl-C that waits for its threads to finish their files, perhaps gigabytes."""
        with self._explaining_errors():
            return Path(hub.hf_hub_download(self.name, file, revision=commit or self.revision, token=self.token))

    def read(self, file: str, offset: int, count: int) -> bytes:
        """Some bytes of a file that is not downloaded."""
        url = hub.hf_hub_url(self.name, file, revision=self.revision)
        headers = build_hf_headers(token=self.token) | {"Range": f"bytes={offset}-{offset + count - 1}"}
        options: dict[str, Any] = {"headers": headers, "follow_redirects": True, "timeout": MIN_HUB_TIMEOUT}
        received = bytearray()
        with self._explaining_errors(), hub.get_session().stream("GET", url, **options) as response:
            hub.utils.hf_raise_for_status(response)
            start = 0 if response.status_code == 206 else offset  # A mirror may send the whole file.
            for chunk in response.iter_bytes():
                received += chunk
                if len(received) >= start + count:
                    break
        return bytes(received[start : start + count])

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        name = self.name
        try:
            yield
        except GatedRepoError:
            raise CheckpointError(
                f"{name} is gated; request access on its hub page, then run `hf auth login` or give a token"
            ) from None
        except RepositoryNotFoundError:
            raise CheckpointError(
                f"{name} is neither a folder nor a model on the hub; "
                "check the name, or `hf auth login` if it is private"
            ) from None
        except RevisionNotFoundError:
            raise CheckpointError(
                f"{name} has no revision {self.revision!r:.80}; give a branch, tag or commit"
            ) from None
        except Exception as error:  # The hub's client lets through whatever its HTTP library raises.
            raise HubUnavailableError(
                f"{name} is not a folder, and the hub did not supply it; check the name, the connection and the disk "
                f"({first_line(error)})"
            ) from None


@dataclass(frozen=True)
class Location:
    """A folder in transformers' layout, or in PEFT's."""

    name: str  # as the user gave it
    folder: Path
    repository: Repository | None = None  # of which the folder is a snapshot
    files_on_hub: Sequence[str] = ()  # if the hub has been asked

    @property
    def has_adapter(self) -> bool:
        return (self.folder / ADAPTER_CONFIG).is_file()

    @property
    def is_adapter(self) -> bool:
        """Some trainers put the base model's config.json beside an adapter, but not its weights."""
        has_model = self.weight_files() or not set(WEIGHT_FILES).isdisjoint(self.files_on_hub)
        return self.has_adapter and not has_model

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
        if not self.has_weights:
            self.fetch_first_of(*WEIGHT_FILES)

    def fetch_first_of(self, *names: str) -> None:
        """Downloads the first of these files that the repository has: whole, or as the shards in its index."""
        if not self.repository:
            return
        on_hub = self.repository.file_sizes()
        for name in names:
            index = self.folder / f"{name}.index.json"
            if name in on_hub or index.is_file():
                for file in [name] if name in on_hub else _shards(index):
                    self.repository.download(file, commit=self.folder.name)
                return


def locate(
    name: str, revision: str | None = None, token: str | bool | None = None, with_code: bool = False
) -> Location:
    """Finds a model's config and tokenizer. A complete copy in the hub's cache is used without asking the hub."""
    path = Path(name).expanduser()
    if name and path.is_dir():
        return Location(name, path)
    if path.is_file():
        raise CheckpointError(f"{name} is a file; give the folder that holds it")
    repository = Repository(name, revision, token)
    snapshot = repository.cached_snapshot()
    cached = Location(name, snapshot, repository) if snapshot else None
    if cached and not (cached.has_adapter or (cached.folder / "config.json").is_file()):
        cached = None
    if cached and cached.has_weights and cached.has_tokenizer and not with_code:
        return cached
    try:
        files = sorted(repository.file_sizes())
    except HubUnavailableError:
        if cached:  # Its config is enough for some uses, and any other will ask the hub again.
            return cached
        raise
    return Location(name, _download_small_files(repository, files, with_code), repository, files)


def is_config_alone(model: str) -> bool:
    """Whether the model is a local folder with no weight file and no index of shards."""
    folder = Path(model).expanduser()
    return folder.is_dir() and not any(folder.glob("*.safetensors*")) and not any(folder.glob("*.bin*"))


def _shards(index: Path) -> list[str]:
    weight_map = read_json(index, MAX_TEXT_BYTES).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
        raise CheckpointError(f"{index} has no weight_map from tensors to files; download it again")
    shards = sorted(set(weight_map.values()))
    for shard in shards:
        if PurePosixPath(shard).is_absolute() or ".." in PurePosixPath(shard).parts:
            raise CheckpointError(f"{index} names {shard!r:.80}, which is outside its folder; download it again")
    return shards


def _download_small_files(repository: Repository, files: list[str], with_code: bool) -> Path:
    """Returns the snapshot's folder."""
    config = next((name for name in ("config.json", ADAPTER_CONFIG) if name in files), None)
    has_only_gguf = not any(file.endswith((".safetensors", ".bin")) for file in files)
    gguf = next((file for file in files if file.endswith(".gguf")), None)
    if gguf and has_only_gguf:
        raise CheckpointError(
            f"{repository.name} holds GGUF files; name one after a colon, as in {repository.name}:{gguf}"
        )
    if config is None:
        raise CheckpointError(f"{repository.name} has no config.json; give a model saved by transformers")
    folder = repository.download(config).parent
    patterns = [*SMALL_FILES, "*.py"] if with_code else SMALL_FILES
    for file in files:
        if any(file.count("/") == pattern.count("/") and fnmatch.fnmatch(file, pattern) for pattern in patterns):
            repository.download(file, commit=folder.name)
    return folder
