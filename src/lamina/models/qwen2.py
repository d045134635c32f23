"""Qwen2: Llama with biases on queries, keys and values alone, and a sliding window in some layers."""

from lamina.models.llama import Llama, reach_by_layer_type
from lamina.ops import AttentionWindow


class Qwen2(Llama):
    def reach(self, index: int) -> AttentionWindow:
        return reach_by_layer_type(self.config, index)

    def attention_bias(self) -> bool:
        return True

    def out_bias(self) -> bool:
        return False

    def mlp_bias(self) -> bool:
        return False


FAMILY = Qwen2
