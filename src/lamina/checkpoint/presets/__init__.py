"""The configs of large or gated models, so that they can be planned and benchmarked offline with random weights.

Each `OWNER/NAME/config.json` beside this file states every value, because transformers' defaults may change.
"""

from pathlib import Path

from lamina.checkpoint.hub import Location

_FOLDERS = {
    f"{file.parent.parent.name}/{file.parent.name}".lower(): file.parent
    for file in Path(__file__).parent.glob("*/*/config.json")
}


def find_preset(name: str) -> Location | None:
    """Case-insensitive, like the hub. A local folder of the same name takes precedence."""
    folder = _FOLDERS.get(name.lower())
    if folder is None or Path(name).is_dir():
        return None
    return Location(name, folder)
