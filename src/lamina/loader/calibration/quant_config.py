"""A QUANT_CONFIG file, as optimum-habana's users write it."""

import re
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from lamina.errors import FileError, suggestion
from lamina.utils.files.keyed import read_keyed_json

DEFAULT_STATISTICS = "./hqt_output/measure"
OTHER_KEYS = {"whitelist": "allowlist", "blacklist": "blocklist"}
CASELESS = ("method", "mode", "observer", "scale_method", "measure_exclude", "fp8_config", "scale_format")

ScaleMethod = Literal[
    "unit_scale",
    "maxabs_arbitrary",
    "maxabs_pow2",
    "maxabs_hw",
    "maxabs_hw_opt_weight",
    "act_maxabs_pow2_weights_pcs_opt_pow2",
]


class Selection(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    types: tuple[str, ...] = ()
    names: tuple[re.Pattern[str], ...] = ()

    def has_type(self, kind: str) -> bool:
        return any(kind in name.lower() for name in self.types)

    def has_name(self, module: str) -> bool:
        return any(pattern.search(module) for pattern in self.names)


class QuantConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    mode: Literal["measure", "quantize"]
    method: Literal["hooks"] = "hooks"
    observer: Literal["maxabs"] = "maxabs"
    scale_method: ScaleMethod = "maxabs_hw"
    allowlist: Selection = Selection()
    blocklist: Selection = Selection()
    dump_stats_path: str = DEFAULT_STATISTICS
    dump_stats_xlsx_path: str | None = None
    measure_exclude: Literal["output", "none"] = "output"
    fp8_config: Literal["e4m3"] = "e4m3"
    scale_format: Literal["scalar", "const"] = "scalar"

    @property
    def statistics_path(self) -> Path:
        return Path(f"{self.dump_stats_path}_hooks_maxabs.json").expanduser()

    def selects(self, module: str, kind: Literal["linear", "kvcache"]) -> bool:
        allow, block = self.allowlist, self.blocklist
        allowed = (not allow.types or allow.has_type(kind)) and (not allow.names or allow.has_name(module))
        return allowed and not block.has_type(kind) and not block.has_name(module)

    @classmethod
    def read(cls, path: Path) -> "QuantConfig":
        file = read_keyed_json(path, CASELESS)
        fields = _without_comments(file.fields)
        for other, own in OTHER_KEYS.items():
            if other in fields and fields.setdefault(own, fields[other]) != fields.pop(other):
                raise FileError(f"{file.place(other)}: {other} is another name for {own}; keep one")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            problem = error.errors()[0]
            key = ".".join(map(str, problem["loc"]))
            place = file.place(next(part for part in reversed(problem["loc"]) if isinstance(part, str)))
            if problem["type"] == "extra_forbidden":
                raise FileError(f"{place} has the unknown key {key}{suggestion(key, cls.model_fields)}") from None
            found = "is missing" if problem["type"] == "missing" else f"cannot be {problem['input']!r:.60}"
            raise FileError(f"{place}: {key} {found}: {problem['msg'].lower()}") from None


def _without_comments(fields: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in fields.items() if not key.startswith("_")}
    return {key: _without_comments(value) if isinstance(value, dict) else value for key, value in kept.items()}
