"""The arguments of `lamina.load`, once: their choices, defaults and help. The flags are made from this."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from lamina.errors import UsageError, suggestion


def _dtype_name(value: Any) -> Any:
    if type(value).__name__ != "dtype":
        return value
    return str(value).removeprefix("torch.").replace("float8_e4m3fn", "fp8")


DtypeName = Annotated[Literal["auto", "float32", "bfloat16", "float16"], BeforeValidator(_dtype_name)]
KVDtypeName = Annotated[Literal["auto", "float32", "bfloat16", "float16", "fp8", "int8"], BeforeValidator(_dtype_name)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=())

    device: Annotated[Literal["auto", "cpu"], BeforeValidator(str)] = Field("auto", description="where the model runs")
    dtype: DtypeName = Field("auto", description="the weights' storage; auto is the checkpoint's")
    kv_dtype: KVDtypeName | dict[Annotated[int, Field(ge=0)] | Literal["default"], KVDtypeName] = Field(
        "auto", description="the cache's storage, for all layers or by layer index; auto is float16"
    )
    quant: Literal["int8", "fp8", "nvfp4"] | None = Field(None, description="a smaller format for the weights")
    enable_nvfp4: bool = Field(False, description="nvfp4 for the routed experts alone")
    mode: Literal["auto", "graph", "eager"] = Field(
        "auto", description="graph records steps on the native kernels; eager runs the PyTorch references"
    )
    model_impl: Literal["auto", "lamina", "transformers"] = Field("auto", description="whose model definition runs")
    weights: Literal["real", "random"] = Field("real", description="random ones need only a config")
    num_layers: int | None = Field(None, ge=0, description="keep the first N layers; 0 keeps all")
    parallel: Literal["auto", "none"] = Field("auto", description="how ranks share the model")
    max_batch_size: int | None = Field(None, ge=1, le=2**16, description="fixes the cache's rows; more prompts queue")
    max_cache_len: int | None = Field(None, ge=1, le=2**30, description="fixes a row's tokens; longer is refused")
    threads: int | None = Field(None, ge=1, le=1024, description="the default is the CPUs that the process may use")
    trust_remote_code: bool = Field(False, description="let the checkpoint run Python code of its own")

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Settings":
        try:
            return cls(**given)
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            if name not in cls.model_fields:
                raise UsageError(f"unknown argument {name}{suggestion(name, cls.model_fields)}") from None
            if isinstance(given[name], Mapping):  # The first complaint is only that it is no string.
                problem = error.errors()[-1]
            raise UsageError(f"{name} cannot be {given[name]!r:.80}: {problem['msg'].lower()}") from None
