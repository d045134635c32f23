"""Qwen2: Llama with biases on queries, keys and values alone, and a sliding window in some layers."""

from lamina.models.llama import Llama, window_by_layer_type
from lamina.ops import AttentionWindow


class Qwen2(Llama):
    def window(self, index: int) -> AttentionWindow:
        return window_by_layer_type(self.config, index)

    def attention_bias(self) -> bool:
        return True

    def out_bias(self) -> bool:
        return False

    def mlp_bias(self) -> bool:
        return False


FAMILY = Qwen2
