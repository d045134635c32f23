"""Byte-level BPE tokenizers, for files that hold a vocabulary and only name the way in which text is cut into words."""

from dataclasses import dataclass

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

# The patterns with which each model's own tokenizer cuts text into words.
CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
THREE_DIGITS = r"\p{N}{1,3}"
QWEN35_WORDS = "|".join([CONTRACTION, LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", SPACES])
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


def _kimi_words() -> str:
    upper, lower = (f"{letters[:-1]}&&[^\\p{{Han}}]]" for letters in (UPPER, LOWER))
    words = [f"{LEAD}{upper}*{lower}+{CONTRACTION}?", f"{LEAD}{upper}+{lower}*{CONTRACTION}?"]
    return "|".join([r"\p{Han}+", *words, THREE_DIGITS, r" ?[^\s\p{L}\p{N}]+[\r\n]*", SPACES])


# By the values of a GGUF's tokenizer.ggml.pre.
SPLITTINGS = {
    name: splitting
    for aliases, splitting in [
        ("gpt-2 phi-2 olmo mpt", Splitting([GPT2_WORDS])),
        ("smollm starcoder refact command-r", Splitting([r"\p{N}", GPT2_WORDS])),
        ("falcon", Splitting([r"[\p{P}$+<=>^~|`]+", GPT2_WORDS, "[0-9]{3}"])),
        ("default", Splitting([r"[\p{P}$+<=>^~|]+", GPT2_WORDS, r"\p{N}+", "[0-9]{3}"])),
        ("llama3 llama-v3 llama-bpe falcon3 lfm2", Splitting([_llama3_words(THREE_DIGITS)], True, True)),
        ("smaug-bpe dbrx", Splitting([_llama3_words(THREE_DIGITS)])),
        ("qwen2 deepseek-r1-qwen", Splitting([_llama3_words(r"\p{N}")], composes_unicode=True)),
        ("qwen35", Splitting([QWEN35_WORDS], composes_unicode=True)),
        ("glm4 glm5", Splitting([_llama3_words(THREE_DIGITS)], True)),
        ("kimi-k2", Splitting([_kimi_words()], True)),
        ("minimax-m2", Splitting([_cased_words(THREE_DIGITS, f"{CONTRACTION}?")], composes_unicode=True)),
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


def byte_level_tokenizer(vocab: dict[str, int], merges: list[tuple[str, str]], splitting: Splitting) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(vocab, merges, ignore_merges=splitting.prefers_whole_words))
    if splitting.composes_unicode:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def merges_by_rank(tokens: list[str]) -> list[tuple[str, str]]:
    """For a tokenizer that joins the two neighbours that make the earliest of these tokens."""
    known = set(tokens)
    return [
        (token[:cut], token[cut:])
        for token in tokens
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in known and token[cut:] in known
    ]
