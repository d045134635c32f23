"""A GGUF's vocabulary as a transformers tokenizer, with its chat templates and the tokens that end a turn."""

from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors
from transformers import PreTrainedTokenizerFast

from lamina.checkpoint.bpe import SPLITTINGS, byte_level_tokenizer, merges_by_rank
from lamina.checkpoint.gguf.files import GgufModel
from lamina.errors import CheckpointError, first_line, notice

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece writes it
SPECIAL_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}  # transformers' names and GGUF's
# A file names one end token at most. Like llama.cpp, Lamina knows the others by their text.
END_OF_TURN_TOKENS = {"<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|eom|>", "<|end|>", "<end_of_turn>"}
END_OF_TURN_TOKENS |= {"<|endoftext|>", "<|end_of_text|>", "<|return|>", "<|call|>", "[e~["}
END_OF_TURN_TOKENS |= {"<eos>", "<turn|>", "<|tool_response>"}
SENTENCEPIECE_KINDS = ("llama", "gemma4")


def read_tokenizer(model: GgufModel) -> PreTrainedTokenizerFast | None:
    keys = _tokenizer_keys(model)
    kind = str(keys.get("model", "none"))
    splitting = SPLITTINGS.get(str(keys.get("pre", "default")))
    if kind in ("none", "no_vocab"):
        return None
    if kind not in SENTENCEPIECE_KINDS and not (kind == "gpt2" and splitting):
        notice(f"{model.name} has a tokenizer that Lamina does not know ({kind}, {keys.get('pre')}); give it token ids")
        return None
    try:
        if kind == "gpt2" and splitting:
            tokenizer = byte_level_tokenizer(_vocabulary(keys), _merges(keys), splitting)
        else:
            tokenizer = _sentencepiece(keys)
        named = {
            f"{name}_token": keys["tokens"][keys[f"{own}_token_id"]]
            for name, own in SPECIAL_TOKENS.items()
            if 0 <= keys.get(f"{own}_token_id", -1) < len(keys["tokens"])
        }
        _add_special_tokens(
            tokenizer, keys, adds_bos=kind in SENTENCEPIECE_KINDS or bool(splitting and splitting.adds_bos)
        )
        return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=_chat_template(model), **named)
    except Exception as error:  # The tokenizers library raises plain exceptions.
        raise CheckpointError(f"cannot read the tokenizer of {model.name}: {first_line(error)}") from None


def end_token_ids(model: GgufModel, tokenizer: Any) -> list[int]:
    keys = _tokenizer_keys(model)
    ids = [keys.get(f"{name}_token_id") for name in ("eos", "eot", "eom")]
    if tokenizer is not None:
        added = tokenizer.get_added_vocab()
        # In gpt-oss's format "<|end|>" ends only a message, such as the reasoning.
        texts = END_OF_TURN_TOKENS - {"<|end|>"} if "<|return|>" in added else END_OF_TURN_TOKENS
        ids += [index for text, index in added.items() if text in texts]
    return list(dict.fromkeys(index for index in ids if type(index) is int and index >= 0))


def _tokenizer_keys(model: GgufModel) -> dict[str, Any]:
    prefix = "tokenizer.ggml."
    return {key.removeprefix(prefix): value for key, value in model.metadata.items() if key.startswith(prefix)}


def _sentencepiece(keys: dict[str, Any]) -> Tokenizer:
    """It joins the two neighbours that make the token with the highest score. Gemma 4's lists its merges instead."""
    vocab = _vocabulary(keys)
    if keys["model"] == "gemma4":
        merges = _merges(keys)
    else:
        merges = merges_by_rank(sorted(vocab, key=lambda token: -keys["scores"][vocab[token]]))
    unknown = keys["tokens"][keys.get("unknown_token_id", 0)]
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token=unknown, byte_fallback=True))
    encoding: list[Any] = [normalizers.Replace(" ", SPACE)]
    decoding: list[Any] = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if keys.get("add_space_prefix", True):
        encoding.append(normalizers.Prepend(SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(encoding)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer


def _merges(keys: dict[str, Any]) -> list[Any]:
    return [tuple(merge.split(" ", 1)) for merge in keys.get("merges", [])]


def _vocabulary(keys: dict[str, Any]) -> dict[str, int]:
    return {token: index for index, token in enumerate(keys["tokens"])}


def _add_special_tokens(tokenizer: Tokenizer, keys: dict[str, Any], adds_bos: bool) -> None:
    tokens = keys["tokens"]
    added = [
        AddedToken(token, normalized=False, special=kind != TokenType.USER_DEFINED)
        for token, kind in zip(tokens, keys.get("token_type", []), strict=False)
        if kind in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
    ]
    tokenizer.add_tokens(added)
    # The template's own names for the two, because a token's text could be read as its syntax.
    template = ["$A"]
    specials = []
    for name, place, default in (("bos", 0, adds_bos), ("eos", 2, False)):
        if keys.get(f"add_{name}_token", default) and f"{name}_token_id" in keys:
            index = keys[f"{name}_token_id"]
            template.insert(place, name)
            specials.append({"id": name, "ids": [index], "tokens": [tokens[index]]})
    tokenizer.post_processor = processors.TemplateProcessing(single=template, special_tokens=specials)


def _chat_template(model: GgufModel) -> str | dict[str, str] | None:
    key = "tokenizer.chat_template"
    named = {name.removeprefix(f"{key}."): text for name, text in model.metadata.items() if name.startswith(f"{key}.")}
    default = model.metadata.get(key)
    return named | {"default": default} if named and default else default
