"""What a config's `quantization_config` says: the formats that a checkpoint has, and which modules have each."""

import fnmatch
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from lamina.errors import CheckpointError, brief
from lamina.quant import Grouped, Scheme, fp8
from lamina.quant.grouped import MXFP4, NVFP4, Code, ScaleFormat

DEFAULT_BLOCK = (128, 128)
EMBEDDING = r"(.*\.)?(embed_tokens(_per_layer)?|embeddings?|wte|wpe|word_embeddings)"
HEAD = r"(.*\.)?lm_head"
LINEAR = rf"(?!{EMBEDDING}$).*"
ROUTED_EXPERT = r".*\.experts\..*"
EXPERT_INDEX = re.compile(r"\.experts\.\d+\.")
SCALE_FORMATS: dict[Any, ScaleFormat] = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}
CODES: dict[int, Code] = {5: "int5", 6: "int6", 7: "int8", 8: "int8"}  # Fewer bits are held in 4.
MODELOPT_SCHEMES = {"FP8": fp8.PER_ROW, "FP8_PER_CHANNEL_PER_TOKEN": fp8.PER_ROW, "NVFP4": NVFP4, "W4A16_NVFP4": NVFP4}


class _UnknownError(Exception):
    """Its message says what the checkpoint is quantized with."""


@dataclass(frozen=True)
class Rule:
    pattern: str  # A module's name, which also stands for all that is in it; "*" is a wildcard. Or "re:" and a regex.
    scheme: Scheme | None

    def matches(self, module: str) -> bool:
        if self.pattern.startswith("re:"):
            return re.match(self.pattern[3:], module) is not None
        if "*" in self.pattern:
            return fnmatch.fnmatchcase(f".{module}.", f"*.{self.pattern}.*")
        return f".{self.pattern}." in f".{module}."


@dataclass(frozen=True)
class QuantizationConfig:
    method: str = ""  # empty for a checkpoint that is not quantized
    # The first that matches a module gives its scheme. That matters only where there are no tensors to go by.
    rules: Sequence[Rule] = ()
    bit_widths: Sequence[int] = ()  # of its integers
    blocks: Sequence[tuple[int, int]] = field(default=(DEFAULT_BLOCK,))  # the rows and columns that may share a scale
    zero_offset: int = 0  # GPTQ's first format stores its zero points less one.

    @classmethod
    def parse(cls, name: str, fields: Any, dtype: Any = None) -> "QuantizationConfig":
        """`dtype` is the model's. Refuses what Lamina cannot read."""
        if not fields:
            return cls()
        try:
            if fields.get("quant_algo", "") is None:  # ModelOpt has quantized only the cache.
                return cls()
            method = str(fields.get("quant_method") or ("modelopt" if "quant_algo" in fields else "")).lower()
            if method not in PARSERS:
                raise _UnknownError(method or "an unnamed method")
            config = PARSERS[method](fields, dtype)
            for rule in config.rules:
                rule.matches("")  # A pattern that is not one raises here.
        except _UnknownError as unknown:
            raise CheckpointError(
                f"{name} is quantized with {unknown!s:.100}, which Lamina cannot read; "
                "use a GGUF, GPTQ, AWQ, compressed-tensors or ModelOpt checkpoint, or an unquantized one with quant"
            ) from None
        except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
            raise CheckpointError(f"{name} has a quantization_config that is not valid ({error!r:.100})") from None
        return replace(config, method=config.method or method)

    def scheme_of(self, module: str) -> Scheme | None:
        if not self.rules:
            return None
        if not self.tells_experts_apart:  # A model may have 100,000 matrices, nearly all of them experts'.
            module = EXPERT_INDEX.sub(".experts.0.", module)
        if module not in self._schemes:
            self._schemes[module] = self._find_scheme(module)
        return self._schemes[module]

    def _find_scheme(self, module: str) -> Scheme | None:
        parts = module.split(".")
        spans = (".".join(parts[start:stop]) for stop in range(len(parts) + 1) for start in range(stop))
        first = min(self._plain_rules.get(span, len(self.rules)) for span in spans)
        first = next((i for i in self._pattern_rules if i < first and self.rules[i].matches(module)), first)
        return self.rules[first].scheme if first < len(self.rules) else None

    def renamed(self, rename: Callable[[str], str]) -> "QuantizationConfig":
        def renamed_rule(rule: Rule) -> Rule:
            return rule if rule.pattern.startswith("re:") else replace(rule, pattern=rename(f"{rule.pattern}.")[:-1])

        return replace(self, rules=[renamed_rule(rule) for rule in self.rules])

    @cached_property
    def _schemes(self) -> dict[str, Scheme | None]:
        return {}

    @cached_property
    def tells_experts_apart(self) -> bool:
        return any(re.search(r"experts.*\d", rule.pattern) for rule in self.rules)

    # A config may list thousands of modules, so plain names are looked up and not tried in turn.
    @cached_property
    def _pattern_rules(self) -> list[int]:
        return [index for index, rule in enumerate(self.rules) if rule.pattern.startswith("re:") or "*" in rule.pattern]

    @cached_property
    def _plain_rules(self) -> dict[str, int]:
        return {rule.pattern: index for index, rule in reversed(list(enumerate(self.rules)))}


def integer_scheme(bits: int, group_size: int | None, scale_dtype: Any, has_zeros: bool) -> Grouped:
    scale_format = SCALE_FORMATS.get(scale_dtype, "bfloat16")
    return Grouped(group_size, code=CODES.get(bits, "int4"), scale_format=scale_format, has_zeros=has_zeros)


def _parse_fp8(fields: dict[str, Any], dtype: Any) -> QuantizationConfig:
    """DeepSeek's and Qwen's, and Meta's "fbgemm_fp8"."""
    if str(fields.get("fmt", "e4m3")) not in ("e4m3", "float8_e4m3fn"):
        raise _UnknownError(f"fp8 ({fields['fmt']})")
    if (expert_dtype := fields.get("expert_dtype") or "fp8") not in ("fp8", "fp4"):
        raise _UnknownError(f"fp8, and {expert_dtype} for its experts")
    block = fields.get("weight_block_size")
    rules = _layer_rules(fields) + _exempt(fields, "modules_to_not_convert", "ignored_layers") + [_regex(HEAD, None)]
    if expert_dtype == "fp4":
        rules.append(_regex(ROUTED_EXPERT, MXFP4))
    rules.append(_regex(LINEAR, fp8.SCHEME if block else fp8.PER_ROW))
    return QuantizationConfig("", rules, blocks=[_block(block or DEFAULT_BLOCK)])


def _parse_mxfp4(fields: dict[str, Any], dtype: Any) -> QuantizationConfig:
    return QuantizationConfig(rules=[*_exempt(fields, "modules_to_not_convert"), _regex(ROUTED_EXPERT, MXFP4)])


def _parse_modelopt(fields: dict[str, Any], dtype: Any) -> QuantizationConfig:
    rules = _layer_rules(fields) + _exempt(fields, "ignore", "exclude_modules")
    if fields["quant_algo"] != "MIXED_PRECISION":
        if not rules:
            rules.append(_regex(HEAD, None))
        rules.append(_regex(LINEAR, _modelopt_scheme(fields)))
    return QuantizationConfig(rules=rules)


def _layer_rules(fields: dict[str, Any]) -> list[Rule]:
    return [Rule(name, _modelopt_scheme(own)) for name, own in (fields.get("quantized_layers") or {}).items()]


def _modelopt_scheme(fields: dict[str, Any]) -> Scheme:
    algorithm = str(fields["quant_algo"]).upper()
    if algorithm not in MODELOPT_SCHEMES:
        raise _UnknownError(f"ModelOpt's {algorithm}")
    return MODELOPT_SCHEMES[algorithm]


def _parse_gptq(fields: dict[str, Any], dtype: Any) -> QuantizationConfig:
    layout = str(fields.get("checkpoint_format") or fields.get("format") or "gptq").lower()
    if layout not in ("gptq", "gptq_v2") or fields.get("is_marlin_format"):
        raise _UnknownError(f"gptq, laid out for {'marlin' if fields.get('is_marlin_format') else layout}")
    return replace(_parse_grouped_integers(fields), method="gptq", zero_offset=1 if layout == "gptq" else 0)


def _parse_awq(fields: dict[str, Any], dtype: Any) -> QuantizationConfig:
    version = str(fields.get("version") or "gemm").lower()
    config = _parse_grouped_integers(fields)
    if version != "gemm" or set(config.bit_widths) != {4}:
        raise _UnknownError(f"awq ({version}, {fields['bits']} bits)")
    return replace(config, method="awq")


def _parse_auto_round(fields: dict[str, Any], dtype: Any) -> QuantizationConfig:
    packing = fields.get("packing_format")
    if packing not in ("auto_round:auto_gptq", "auto_round:auto_awq") or fields.get("data_type", "int") != "int":
        raise _UnknownError(f"auto-round ({packing})")
    return (_parse_gptq if packing.endswith("gptq") else _parse_awq)(fields, dtype)


def _parse_grouped_integers(fields: dict[str, Any]) -> QuantizationConfig:
    """GPTQModel's `dynamic` and auto-round's `extra_config` give some modules settings of their own."""
    variants: dict[str, dict[str, Any] | None] = {}
    for pattern, own in (fields.get("dynamic") or {}).items():
        variants["re:" + re.sub(r"^[+-]:", "", pattern)] = None if pattern.startswith("-:") else fields | own
    for name, own in (fields.get("extra_config") or {}).items():
        variants[name] = None if own.get("bits", 0) >= 16 else fields | own
    if not fields.get("lm_head"):
        variants.setdefault(f"re:{HEAD}$", None)
    variants[f"re:{LINEAR}$"] = fields

    rules = _exempt(fields, "modules_to_not_convert")
    bit_widths = []
    blocks = []
    for pattern, own in variants.items():
        scheme = None
        if own:
            bit_widths.append(_bits(own["bits"]))
            group_size = None if own.get("group_size", -1) == -1 else _block([1, own["group_size"]])[1]
            blocks += [(1, group_size)] if group_size else []
            scheme = integer_scheme(own["bits"], group_size, torch.float16, own["bits"] < 8 or not own.get("sym"))
        rules.append(Rule(pattern, scheme))
    return QuantizationConfig("", rules, sorted(set(bit_widths)), list(dict.fromkeys(blocks)))


def _parse_compressed_tensors(fields: dict[str, Any], dtype: Any) -> QuantizationConfig:
    if (fields.get("transform_config") or {}).get("config_groups"):
        raise _UnknownError("compressed-tensors' transforms")
    if (sparsity := (fields.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _UnknownError(f"compressed-tensors' {sparsity}")
    if fields.get("format") == "marlin-24":
        raise _UnknownError("compressed-tensors' marlin-24")
    by_name = []
    by_class = []
    bit_widths = []
    blocks = []
    for group in (fields.get("config_groups") or {}).values():
        weights = group.get("weights")
        if not weights:
            continue
        if weights.get("block_structure"):
            blocks.append(_block(weights["block_structure"]))
        elif (weights.get("group_size") or -1) != -1:
            blocks.append(_block([1, weights["group_size"]]))
        bit_widths.append(_bits(weights["num_bits"]))
        scheme = _compressed_tensors_scheme(weights, dtype)
        for target in group.get("targets") or ["Linear"]:
            if target in ("Linear", "Embedding"):
                by_class.append(_regex(LINEAR if target == "Linear" else EMBEDDING, scheme))
            else:
                by_name.append(Rule(target, scheme))
    rules = _exempt(fields, "ignore") + by_name + by_class
    return QuantizationConfig("", rules, sorted(set(bit_widths)), [*dict.fromkeys(blocks)])


def _compressed_tensors_scheme(weights: dict[str, Any], dtype: Any) -> Scheme:
    kind = (weights.get("type", "int"), weights["num_bits"])
    group_size = None if weights.get("group_size") == -1 else weights.get("group_size")
    if kind[0] == "int":
        return integer_scheme(kind[1], group_size, dtype, has_zeros=not weights.get("symmetric", True))
    if kind == ("float", 8):
        return fp8.SCHEME if group_size or weights.get("block_structure") else fp8.PER_ROW
    if kind == ("float", 4) and group_size in (NVFP4.group_size, MXFP4.group_size):
        return NVFP4 if group_size == NVFP4.group_size else MXFP4
    raise _UnknownError(f"compressed-tensors' {kind[1]}-bit {kind[0]}")


def _exempt(fields: dict[str, Any], *keys: str) -> list[Rule]:
    return [Rule(pattern, None) for key in keys for pattern in fields.get(key) or ()]


def _regex(pattern: str, scheme: Scheme | None) -> Rule:
    return Rule(f"re:{pattern}$", scheme)


def _bits(value: Any) -> int:
    if type(value) is not int or not 1 <= value <= 8:
        raise _UnknownError(f"codes of {brief(value)} bits")
    return value


def _block(sizes: Any) -> tuple[int, int]:
    if not (len(sizes) == 2 and all(type(size) is int and 0 < size <= 2**20 for size in sizes)):
        raise ValueError(f"the block size {brief(sizes)} must be two positive numbers")
    return sizes[0], sizes[1]


PARSERS: dict[str, Callable[[dict[str, Any], Any], QuantizationConfig]] = {
    "fp8": _parse_fp8,
    "fbgemm_fp8": _parse_fp8,
    "mxfp4": _parse_mxfp4,
    "modelopt": _parse_modelopt,
    "modelopt_fp4": _parse_modelopt,
    "gptq": _parse_gptq,
    "awq": _parse_awq,
    "auto-round": _parse_auto_round,
    "compressed-tensors": _parse_compressed_tensors,
}
