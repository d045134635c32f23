"""A model's step over one cache, recorded on its first run and replayed from then on."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lamina import ops
from lamina.cache import LayerCache
from lamina.models.base import Decoder
from lamina.ops.recording import Recording
from lamina.runner.feeds import GraphKey, InputBuffers, ScheduledSequence


class Graph:
    """Two tapes, because the layers run on every token and the head on only some."""

    def __init__(self, model: Decoder, shape: GraphKey, new_tape: Callable[[Sequence[Tensor]], Recording]) -> None:
        self._model, self._new_tape = model, new_tape
        self._buffers = InputBuffers(shape)
        self.parts: dict[str, tuple[Recording, Tensor]] = {}

    def run(self, feeds: Sequence[ScheduledSequence], caches: Sequence[LayerCache]) -> Tensor:
        model, buffers = self._model, self._buffers
        tokens, outputs = buffers.fill(feeds)
        hidden = self._run_part("layers", buffers.token_ids, tokens, lambda: model(buffers.step(), caches))
        if not outputs:
            return torch.empty(0, model.vocab_size)
        logits = self._run_part(
            "head", buffers.outputs, outputs, lambda: model.logits(ops.select(hidden, buffers.outputs))
        )
        return logits[:outputs]

    def _run_part(self, name: str, source: Tensor, live: int, compute: Callable[[], Tensor]) -> Tensor:
        if name in self.parts:
            tape, result = self.parts[name]
            tape.replay(live)
        else:
            tape = self._new_tape([source])
            with tape.recording(live):
                result = compute()
            self.parts[name] = tape, result  # Only now: an interrupted recording is never replayed.
        return result
