"""`/v1/completions`."""

from dataclasses import replace
from typing import Any

from lamina.engine.completion import Delta
from lamina.errors import brief
from lamina.server.answer import Answer
from lamina.server.errors import ApiError
from lamina.server.logprobs import CompletionLogprobs
from lamina.server.model import ServedModel
from lamina.server.protocol import CompletionBody


class CompletionAnswer(Answer):
    id_prefix = "cmpl-"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, model: ServedModel, body: CompletionBody) -> None:
        self._body = body
        self._prompts = [encode(model, prompt, body.add_special_tokens) for prompt in body.prompt]
        self._logprobs: dict[int, CompletionLogprobs] = {}  # by the index of each choice that has begun
        model.check_lengths(self._prompts, body.n, body.max_tokens, "prompt")
        options = model.options(body, max(1, body.max_tokens))
        options["logprobs"] = body.logprobs
        options["prompt_logprobs"] = body.logprobs if body.echo else None
        options["skip_special_tokens"] = body.skip_special_tokens
        super().__init__(model, body, self._prompts, sum(map(len, self._prompts)), options)

    def shown(self, delta: Delta) -> Delta:
        """`max_tokens: 0` asks only for the echo. The engine generates a token all the same."""
        if self._body.max_tokens or not delta.completion:
            return delta
        completion = replace(delta.completion, finish_reason="length")
        return replace(delta, token_ids=[], text="", logprobs=[], completion=completion)

    def choice(self, delta: Delta) -> dict[str, Any]:
        body = self._body
        number = delta.index // body.n
        echo = None
        if delta.index not in self._logprobs:
            prompt = self._prompt_text(number) if body.echo or body.logprobs is not None else ""
            self._logprobs[delta.index] = CompletionLogprobs(
                self._model.vocabulary, len(prompt), body.skip_special_tokens
            )
            echo = prompt if body.echo else None
        logprobs = None
        if body.logprobs is not None:
            writer = self._logprobs[delta.index]
            before = {} if echo is None else writer.of_prompt(echo, self._prompts[number], delta.prompt_logprobs or [])
            logprobs = {
                name: before.get(name, []) + own for name, own in writer.of_answer(delta.logprobs or []).items()
            }
        finish_reason = delta.completion.finish_reason if delta.completion else None
        text = (echo or "") + delta.text
        return {"index": delta.index, "text": text, "logprobs": logprobs, "finish_reason": finish_reason}

    def _prompt_text(self, number: int) -> str:
        prompt = self._body.prompt[number]
        return prompt if isinstance(prompt, str) else self._model.vocabulary.decode(prompt)


def encode(model: ServedModel, prompt: Any, add_special_tokens: bool) -> list[int]:
    if isinstance(prompt, str):
        tokenizer = model.require_tokenizer("prompt")
        model.check_characters(len(prompt), "prompt")
        return tokenizer.encode(prompt, add_special_tokens=add_special_tokens, verbose=False)
    if not isinstance(prompt, list) or not set(map(type, prompt)) <= {int}:
        raise ApiError(f"a prompt cannot be {brief(prompt)}; give a string, or a list of token ids", "prompt")
    return prompt
