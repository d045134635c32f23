"""Lamina's options as a transformers GenerationConfig."""

from typing import Any

import transformers

from lamina.engine.options import ALIASES, Options


class GenerationConfig(transformers.GenerationConfig):
    """transformers' config with Lamina's options added. One left at None comes from the checkpoint or the default.

    optimum-habana's names are accepted, as arguments and as attributes, and are saved under Lamina's.
    """

    def __init__(self, **kwargs: Any) -> None:
        for alias, name in ALIASES.items():
            if (value := kwargs.pop(alias, None)) is not None:
                kwargs[name] = value
        own = {name: kwargs.pop(name, None) for name in _ADDED_OPTIONS}
        super().__init__(**kwargs)
        for name, value in own.items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "valid_sequence_lengths" and hasattr(value, "tolist"):
            value = value.tolist()
        super().__setattr__(ALIASES.get(name, name), value)

    def __getattr__(self, name: str) -> Any:
        if name in ALIASES:
            return getattr(self, ALIASES[name])
        raise AttributeError(name)

    def validate(self, *args: Any, **kwargs: Any) -> None:
        # transformers objects to output_logits without return_dict_in_generate, which Lamina does not need.
        wanted = vars(self).get("output_logits")
        self.output_logits = None
        try:
            super().validate(*args, **kwargs)
        finally:
            self.output_logits = wanted

    def to_diff_dict(self) -> dict[str, Any]:
        return {name: value for name, value in super().to_diff_dict().items() if value is not None}


_CALL_ARGUMENTS = {"assistant_model", "logits_processor", "attention_mask"}  # A config is saved, and cannot hold these.
_ADDED_OPTIONS = sorted(Options.model_fields.keys() - vars(transformers.GenerationConfig()).keys() - _CALL_ARGUMENTS)
