"""`load` and `Engine`: the public calls."""

from collections.abc import Generator, Mapping
from typing import Any

from torch import Tensor

from lamina.config import Settings
from lamina.engine.core import EngineCore, Stats
from lamina.engine.request import Completion
from lamina.errors import UsageError
from lamina.loader.loaded_model import LoadedModel
from lamina.loader.open import open_model
from lamina.runner import ModelRunner


class Engine:
    """Made by `lamina.load`. Several threads may call one engine; their calls take turns."""

    def __init__(self, loaded: LoadedModel, runner: ModelRunner | None = None) -> None:
        self._core = EngineCore(loaded, runner)

    @property
    def tokenizer(self) -> Any:
        """transformers' tokenizer, or None if the checkpoint has none."""
        return self._core.loaded.info.tokenizer

    @property
    def stats(self) -> Stats:
        return self._core.stats

    def generate(self, prompts: Any, generation_config: Any = None, **options: Any) -> list[Completion]:
        """Completes a string, a list of strings or of token-id lists, or a left-padded tensor of ids.

        Returns `num_return_sequences` completions for each prompt, in the prompts' order.
        """
        return list(self._core.generate(prompts, self._values(options), self._values(generation_config)))

    def chat(self, messages: Any, generation_config: Any = None, **options: Any) -> Completion:
        """Answers a list of {"role": ..., "content": ...} through the model's chat template."""
        return self._core.chat(messages, self._values(options), self._values(generation_config))

    def stream(self, prompt: Any, generation_config: Any = None, **options: Any) -> Generator[str, None, None]:
        """Yields the text for one prompt, or one list of messages, as it is generated."""
        return self._core.stream(prompt, self._values(options), self._values(generation_config))

    def logits(self, token_ids: Any) -> Tensor:
        """Float32 [len, vocab]: at each position, the logits for the token after it."""
        return self._core.logits(token_ids)

    @staticmethod
    def _values(config: Any) -> dict[str, Any]:
        """The options in a mapping or a GenerationConfig, as the core takes them."""
        if config is None:
            return {}
        if not isinstance(config, Mapping) and not hasattr(config, "to_dict"):
            raise UsageError(f"generation_config cannot be {config!r:.40}; give a GenerationConfig, or use keywords")
        values = dict(config if isinstance(config, Mapping) else vars(config))
        for name in values:
            if not isinstance(name, str):
                raise UsageError(f"generation_config has the key {name!r:.40}; its keys must be names of options")
        assistant = values.get("assistant_model")
        if isinstance(assistant, Engine):
            values["assistant_model"] = assistant._core.loaded
        return values


def load(model: Any, **settings: Any) -> Engine:
    """Loads a hub id or a folder. `docs/generation.md` lists the settings."""
    engine = Engine(open_model(model, Settings.of(settings), prefault=True))
    engine._core.load()
    return engine
