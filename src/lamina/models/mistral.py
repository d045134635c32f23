"""Mistral: Llama with a sliding window and no biases."""

from lamina.models.llama import Llama
from lamina.ops import AttentionWindow


class Mistral(Llama):
    def window(self, index: int) -> AttentionWindow:
        return AttentionWindow(sliding=self.config.sliding_window)

    def attention_bias(self) -> bool:
        return False

    def mlp_bias(self) -> bool:
        return False


FAMILY = Mistral
