"""The draft model of `assistant_model`."""

from dataclasses import dataclass
from typing import Any

from lamina.cache import KVCacheManager
from lamina.config import Settings
from lamina.errors import UsageError
from lamina.loader.loaded_model import LoadedModel
from lamina.loader.open import open_model
from lamina.runner import ModelRunner


@dataclass(frozen=True)
class Assistant:
    """It has a cache and graphs of its own, so that an engine that lends its model stays free for other calls."""

    source: Any  # a hub id, a folder, or a `LoadedModel`
    runner: ModelRunner
    cache_manager: KVCacheManager

    @classmethod
    def open(cls, source: Any, target: LoadedModel) -> "Assistant":
        if isinstance(source, LoadedModel):
            draft = source
        else:
            inherited = target.settings.model_dump(include={"device", "mode", "threads"})
            draft = open_model(source, Settings.of(inherited | {"quant": "none", "parallel": "none"}))
        if not _have_one_vocabulary(draft, target):
            raise UsageError("assistant_model has another vocabulary; choose a smaller model with the same tokenizer")
        if not all(spec.can_roll_back for spec in draft.cache_layout.specs):
            raise UsageError("assistant_model has recurrent layers, which cannot take back a draft; choose another")
        draft.weight_store.load()
        # The target's ranks must agree on the size of the draft's cache too.
        manager = KVCacheManager(draft.cache_layout, lambda: draft.backend.free_memory_per_rank(target.model.group))
        return cls(source, ModelRunner(draft.model, draft.backend), manager)


def _have_one_vocabulary(draft: LoadedModel, target: LoadedModel) -> bool:
    if draft.info.tokenizer and target.info.tokenizer:
        return draft.info.tokenizer.get_vocab() == target.info.tokenizer.get_vocab()
    return draft.model.vocab_size == target.model.vocab_size
