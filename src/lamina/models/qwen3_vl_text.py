"""Qwen3-VL's text model: Qwen3 with no sliding window. With one position for each token, M-RoPE is plain RoPE."""

from lamina.models.qwen3 import Qwen3
from lamina.ops import AttentionWindow


class Qwen3VL(Qwen3):
    def window(self, index: int) -> AttentionWindow:
        return AttentionWindow()


FAMILY = Qwen3VL
