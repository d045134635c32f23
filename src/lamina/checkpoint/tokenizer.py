"""A checkpoint's tokenizer."""

from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from lamina.checkpoint.hub import Location
from lamina.checkpoint.utf8 import as_plain_utf8
from lamina.errors import CheckpointError, first_line


def read_tokenizer(
    location: Location, config: PreTrainedConfig, trust_remote_code: bool = False
) -> PreTrainedTokenizerBase | None:
    if not location.has_tokenizer:
        return None
    try:
        with as_plain_utf8(location.folder) as folder:
            return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise CheckpointError(f"cannot read the tokenizer of {location.name}: {first_line(error)}") from None
