"""A GGUF's vocabulary as a transformers tokenizer, with its chat templates and the tokens that end a turn."""

from dataclasses import dataclass
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from lamina.checkpoint.gguf.files import GgufModel
from lamina.errors import CheckpointError, first_line, notice

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece writes it
SPECIAL_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}  # transformers' names and GGUF's
# A file names one end token at most. Like llama.cpp, Lamina knows the others by their text.
END_OF_TURN_TOKENS = {"<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|eom|>", "<|end|>", "<end_of_turn>"}
END_OF_TURN_TOKENS |= {"<|endoftext|>", "<|end_of_text|>"}

# The patterns with which each model's own tokenizer cuts text into words.
CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
THREE_DIGITS = r"\p{N}{1,3}"
DEEPSEEK_WORDS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + SPACES


def _llama3_words(digits: str) -> str:
    return "|".join([CONTRACTION, LEAD + r"\p{L}+", digits, r" ?[^\s\p{L}\p{N}]+[\r\n]*", SPACES])


def _cased_words(digits: str, ending: str) -> str:
    words = [f"{LEAD}{UPPER}*{LOWER}+{ending}", f"{LEAD}{UPPER}+{LOWER}*{ending}"]
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", SPACES])


@dataclass(frozen=True)
class Splitting:
    patterns: list[str]  # Each cuts the pieces that the one before has left.
    prefers_whole_words: bool = False  # A word that is a token is not merged up from its bytes.
    adds_bos: bool = False  # unless the file says
    composes_unicode: bool = False


# By the values of tokenizer.ggml.pre.
SPLITTINGS = {
    name: splitting
    for aliases, splitting in [
        ("gpt-2 phi-2 olmo mpt", Splitting([GPT2_WORDS])),
        ("smollm starcoder refact command-r", Splitting([r"\p{N}", GPT2_WORDS])),
        ("falcon", Splitting([r"[\p{P}$+<=>^~|`]+", GPT2_WORDS, "[0-9]{3}"])),
        ("default", Splitting([r"[\p{P}$+<=>^~|]+", GPT2_WORDS, r"\p{N}+", "[0-9]{3}"])),
        ("llama3 llama-v3 llama-bpe falcon3", Splitting([_llama3_words(THREE_DIGITS)], True, True)),
        ("smaug-bpe dbrx", Splitting([_llama3_words(THREE_DIGITS)])),
        ("qwen2 deepseek-r1-qwen", Splitting([_llama3_words(r"\p{N}")], composes_unicode=True)),
        ("deepseek-v3 joyai-llm", Splitting([THREE_DIGITS, "[\u4e00-\u9fa5\u3040-\u30ff]+", DEEPSEEK_WORDS])),
        (
            "deepseek-coder",
            Splitting(["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}"]),
        ),
        ("tekken pixtral", Splitting([_cased_words(r"\p{N}", "")], True, True)),
        ("gpt-4o llama4", Splitting([_cased_words(THREE_DIGITS, f"{CONTRACTION}?")], True)),
    ]
    for name in aliases.split()
}


def read_tokenizer(model: GgufModel) -> PreTrainedTokenizerFast | None:
    keys = _tokenizer_keys(model)
    kind = str(keys.get("model", "none"))
    splitting = SPLITTINGS.get(str(keys.get("pre", "default")))
    if kind in ("none", "no_vocab"):
        return None
    if kind != "llama" and not (kind == "gpt2" and splitting):
        notice(f"{model.name} has a tokenizer that Lamina does not know ({kind}, {keys.get('pre')}); give it token ids")
        return None
    try:
        tokenizer = _byte_level(keys, splitting) if kind == "gpt2" and splitting else _sentencepiece(keys)
        named = {
            f"{name}_token": keys["tokens"][keys[f"{own}_token_id"]]
            for name, own in SPECIAL_TOKENS.items()
            if 0 <= keys.get(f"{own}_token_id", -1) < len(keys["tokens"])
        }
        _add_special_tokens(tokenizer, keys, adds_bos=kind == "llama" or bool(splitting and splitting.adds_bos))
        return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=_chat_template(model), **named)
    except Exception as error:  # The tokenizers library raises plain exceptions.
        raise CheckpointError(f"cannot read the tokenizer of {model.name}: {first_line(error)}") from None


def end_token_ids(model: GgufModel, tokenizer: Any) -> list[int]:
    keys = _tokenizer_keys(model)
    ids = [keys.get(f"{name}_token_id") for name in ("eos", "eot", "eom")]
    if tokenizer is not None:
        ids += [index for text, index in tokenizer.get_added_vocab().items() if text in END_OF_TURN_TOKENS]
    return list(dict.fromkeys(index for index in ids if type(index) is int and index >= 0))


def _tokenizer_keys(model: GgufModel) -> dict[str, Any]:
    prefix = "tokenizer.ggml."
    return {key.removeprefix(prefix): value for key, value in model.metadata.items() if key.startswith(prefix)}


def _byte_level(keys: dict[str, Any], splitting: Splitting) -> Tokenizer:
    merges = [tuple(merge.split(" ", 1)) for merge in keys.get("merges", [])]
    tokenizer = Tokenizer(models.BPE(_vocabulary(keys), merges, ignore_merges=splitting.prefers_whole_words))
    if splitting.composes_unicode:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(keys: dict[str, Any]) -> Tokenizer:
    """It joins the two neighbours that make the token with the highest score, which a list of merges can say too."""
    vocab = _vocabulary(keys)
    by_score = sorted(vocab, key=lambda token: -keys["scores"][vocab[token]])
    merges = [
        (token[:cut], token[cut:])
        for token in by_score
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in vocab and token[cut:] in vocab
    ]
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
