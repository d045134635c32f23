"""A checkpoint's tokenizer."""

from pathlib import Path

from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from lamina.checkpoint.hub import Location
from lamina.checkpoint.kimi_tokenizer import is_kimi_tokenizer, read_kimi_tokenizer
from lamina.checkpoint.utf8 import as_plain_utf8
from lamina.errors import CheckpointError, first_line
from lamina.utils.files.json_text import read_json
from lamina.utils.files.text import MAX_TEXT_BYTES


def read_tokenizer(
    location: Location, config: PreTrainedConfig, trust_remote_code: bool = False
) -> PreTrainedTokenizerBase | None:
    if not location.has_tokenizer:
        return None
    try:
        if not trust_remote_code and is_kimi_tokenizer(location.folder):
            return read_kimi_tokenizer(location.folder)
        with as_plain_utf8(location.folder) as folder:
            tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise CheckpointError(f"cannot read the tokenizer of {location.name}: {first_line(error)}") from None
    tokenizer.chat_template = tokenizer.chat_template or _processor_template(location.folder)
    return tokenizer


def _processor_template(folder: Path) -> str | None:
    """A multimodal checkpoint may have its chat template only where its processor looks."""
    for name in ("chat_template.json", "processor_config.json"):
        if (folder / name).is_file():
            template = read_json(folder / name, MAX_TEXT_BYTES).get("chat_template")
            if isinstance(template, str):
                return template
    return None
