"""`/v1/completions`."""

from dataclasses import replace
from typing import Any

from lamina.engine.completion import Delta
from lamina.errors import brief
from lamina.server import limits
from lamina.server.answer import Answer
from lamina.server.errors import ApiError
from lamina.server.logprobs import CompletionLogprobs
from lamina.server.model import ServedModel, check_batch_tokens
from lamina.server.protocol import CompletionBody


class CompletionAnswer(Answer):
    id_prefix = "cmpl-"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, model: ServedModel, body: CompletionBody) -> None:
        self._body = body
        self._prompts = _encode_prompts(model, body)
        self._logprobs: dict[int, CompletionLogprobs] = {}  # by the index of each choice that has begun
        options = model.options(body, max(1, body.max_tokens))
        options["logprobs"] = body.logprobs
        options["prompt_logprobs"] = body.logprobs if body.echo else None
        options["skip_special_tokens"] = body.skip_special_tokens
        super().__init__(model, body, self._prompts, sum(map(len, self._prompts)), options)

    def trimmed(self, delta: Delta) -> Delta:
        """`max_tokens: 0` asks only for the echo. The engine generates a token all the same."""
        if self._body.max_tokens or not delta.completion:
            return delta
        completion = replace(delta.completion, finish_reason="length")
        return replace(delta, token_ids=[], text="", logprobs=[], completion=completion)

    def next_choice(self, delta: Delta) -> dict[str, Any]:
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
            if echo is not None:
                writer.add_prompt(echo, self._prompts[number], delta.prompt_logprobs or [])
            writer.add_answer(delta.logprobs or [])
            logprobs = writer.take()
        finish_reason = delta.completion.finish_reason if delta.completion else None
        text = (echo or "") + delta.text
        return {"index": delta.index, "text": text, "logprobs": logprobs, "finish_reason": finish_reason}

    def _prompt_text(self, number: int) -> str:
        prompt = self._body.prompt[number]
        return prompt if isinstance(prompt, str) else self._model.vocabulary.decode(prompt)


def _encode_prompts(model: ServedModel, body: CompletionBody) -> list[list[int]]:
    """Each is checked before the next is tokenized."""
    choices = body.n * len(body.prompt)
    if choices > limits.MAX_CHOICES:
        raise ApiError(f"prompts times n is {choices:,}, over the limit of {limits.MAX_CHOICES:,}; lower n", "n")
    prompts = []
    num_tokens = 0
    for prompt in body.prompt:
        if isinstance(prompt, str):
            prompt = model.encode(prompt, body.add_special_tokens, "prompt")
        elif not isinstance(prompt, list) or not set(map(type, prompt)) <= {int}:
            raise ApiError(f"a prompt cannot be {brief(prompt)}; give a string, or a list of token ids", "prompt")
        num_tokens += body.n * len(prompt)
        model.check_length(prompt, body.max_tokens, "prompt")
        check_batch_tokens(choices, num_tokens, "prompt")
        prompts.append(prompt)
    return prompts
