"""The configs of large or gated models, so that they can be planned and benchmarked offline with random weights.

Each `OWNER/NAME/config.json` beside this file holds every value, because transformers' defaults may move.
"""

import os
from pathlib import Path

from lamina.checkpoint.hub import Location

_FOLDERS = {
    f"{file.parent.parent.name}/{file.parent.name}": file.parent
    for file in sorted(Path(__file__).parent.glob("*/*/config.json"))
}


def find_preset(model: str | os.PathLike[str]) -> Location | None:
    """Like the hub, it ignores case. A folder of the same name comes first."""
    name = os.fspath(model)
    for preset, folder in _FOLDERS.items():
        if name.lower() == preset.lower() and not Path(name).is_dir():
            return Location(name, folder)
    return None
