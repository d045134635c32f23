"""Ministral: Mistral with a sliding window in only some layers."""

from lamina.models.llama import window_by_layer_type
from lamina.models.mistral import Mistral
from lamina.ops import AttentionWindow


class Ministral(Mistral):
    def window(self, index: int) -> AttentionWindow:
        return window_by_layer_type(self.config, index)


FAMILY = Ministral
