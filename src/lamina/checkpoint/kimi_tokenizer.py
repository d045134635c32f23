"""Kimi's tokenizer. Its checkpoints have a vocabulary in tiktoken's format, and code of their own to read it."""

from base64 import b64decode
from pathlib import Path

from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from lamina.checkpoint.bpe import SPLITTINGS, byte_level_tokenizer, merges_by_rank
from lamina.utils.files.json_text import read_json
from lamina.utils.files.text import MAX_TEXT_BYTES, read_text

VOCABULARY = "tiktoken.model"
NUM_RESERVED_TOKENS = 256  # after the vocabulary, of which tokenizer_config.json names some


def is_kimi_tokenizer(folder: Path) -> bool:
    settings = folder / "tokenizer_config.json"
    if (folder / "tokenizer.json").is_file() or not ((folder / VOCABULARY).is_file() and settings.is_file()):
        return False
    return "tokenization_kimi." in str(read_json(settings, MAX_TEXT_BYTES).get("auto_map"))


def read_kimi_tokenizer(folder: Path) -> PreTrainedTokenizerFast:
    """Each line has a token's bytes in base64, and its rank, which is also its id."""
    characters = bytes_to_unicode()
    lines = (line.split() for line in read_text(folder / VOCABULARY, MAX_TEXT_BYTES).splitlines() if line.strip())
    vocab = {"".join(characters[byte] for byte in b64decode(token)): int(rank) for token, rank in lines}
    if not vocab.keys() >= set(characters.values()):
        raise ValueError(f"{VOCABULARY} lacks a token for some byte; download it again")
    tokenizer = byte_level_tokenizer(vocab, merges_by_rank(sorted(vocab, key=vocab.__getitem__)), SPLITTINGS["kimi-k2"])

    settings = read_json(folder / "tokenizer_config.json", MAX_TEXT_BYTES)
    named = settings.get("added_tokens_decoder", {})
    for index in range(len(vocab), len(vocab) + NUM_RESERVED_TOKENS):
        entry = named.get(str(index), {"content": f"<|reserved_token_{index}|>"})
        tokenizer.add_tokens([AddedToken(entry["content"], normalized=False, special=entry.get("special", True))])
    template = folder / "chat_template.jinja"
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        chat_template=read_text(template, MAX_TEXT_BYTES) if template.is_file() else settings.get("chat_template"),
        **{name: settings[name] for name in ("bos_token", "eos_token", "unk_token", "pad_token") if name in settings},
    )
