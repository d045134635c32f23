"""Incremental detokenization, for streams."""

from lamina.engine.tokenizer import Tokenizer

REPLACEMENT_CHARACTER = "\ufffd"  # What a character decodes to while some of its bytes are still to come.


class IncrementalDetokenizer:
    """Cuts a growing list of tokens into pieces that join to its whole text, and never split a character."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # Decoding starts one piece early, because a token's leading space depends on its having a neighbour.
        self._prefix_start = 0
        self._num_sent = 0

    def next_piece(self, tokens: list[int], is_final: bool) -> str:
        prefix = self._tokenizer.decode(tokens[self._prefix_start : self._num_sent])
        piece = self._tokenizer.decode(tokens[self._prefix_start :])[len(prefix) :]
        if not piece or (piece.endswith(REPLACEMENT_CHARACTER) and not is_final):
            return ""
        self._prefix_start = self._num_sent
        self._num_sent = len(tokens)
        return piece
