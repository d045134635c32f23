"""`/tokenize` and `/detokenize`, in vLLM's shapes."""

from fastapi import Response

from lamina.server.errors import ApiError
from lamina.server.model import ServedModel
from lamina.server.protocol import Conversation, DetokenizeBody, TokenizeBody
from lamina.server.responses import json_response


def tokenize(model: ServedModel, body: TokenizeBody) -> Response:
    if (body.prompt is None) == (not body.messages):
        raise ApiError("give either prompt or messages", "prompt")
    if body.prompt is None:
        if body.add_special_tokens:
            raise ApiError("the chat template writes the special tokens; drop add_special_tokens", "add_special_tokens")
        tokens = model.chat_prompt(body).tokens
    else:
        for name in Conversation.model_fields:
            if name != "messages" and name in body.model_fields_set:
                raise ApiError(f"{name} needs messages; drop it", name)
        tokens = model.encode(body.prompt, body.add_special_tokens is not False, "prompt")
    return json_response({"tokens": tokens, "count": len(tokens), "max_model_len": model.engine.context_length})


def detokenize(model: ServedModel, body: DetokenizeBody) -> Response:
    size = len(model.require_tokenizer("tokens"))
    if len(body.tokens) > model.engine.context_length:
        raise ApiError(
            f"there are over {model.engine.context_length} tokens, the model's context; split them", "tokens"
        )
    if not all(0 <= token < size for token in body.tokens):
        raise ApiError(f"the tokenizer's ids run from 0 to {size - 1}; correct tokens", "tokens")
    return json_response({"prompt": model.vocabulary.decode(body.tokens)})
