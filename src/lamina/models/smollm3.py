"""SmolLM3: Llama without RoPE in some layers."""

from lamina.layers.rope import Rope
from lamina.models.llama import Llama, window_by_layer_type
from lamina.ops import AttentionWindow


class SmolLM3(Llama):
    def rope_for_layer(self, index: int) -> Rope | None:
        return self.rope if self.config.no_rope_layers[index] else None  # Despite its name, 1 means RoPE.

    def window(self, index: int) -> AttentionWindow:
        return window_by_layer_type(self.config, index)


FAMILY = SmolLM3
