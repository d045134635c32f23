"""Mistral: Llama with a sliding window and no biases."""

from lamina.models.llama import Llama
from lamina.ops import AttentionWindow


class Mistral(Llama):
    def reach(self, index: int) -> AttentionWindow:
        return AttentionWindow(window=self.config.sliding_window)

    def attention_bias(self) -> bool:
        return False

    def mlp_bias(self) -> bool:
        return False


FAMILY = Mistral
