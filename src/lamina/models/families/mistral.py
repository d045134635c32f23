"""Mistral: Llama with a sliding window and no biases."""

from lamina.models.families.llama import Llama
from lamina.ops import Reach


class Mistral(Llama):
    def reach(self, index: int) -> Reach:
        return Reach(window=self.config.sliding_window)

    def attention_bias(self) -> bool:
        return False

    def mlp_bias(self) -> bool:
        return False


FAMILY = Mistral
