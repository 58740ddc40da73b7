"""The quantized formats that kvrelay reads, as their configs describe them. Loads no torch.

A field here either changes how tensors are read, or has a type that admits only what kvrelay
applies. Other fields say how the weights were found, or how to round activations and KV.
"""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    PositiveInt,
    ValidationInfo,
    field_validator,
)

_Lower = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
_Off = Annotated[None, BeforeValidator(lambda value: value or None)]  # also false, {} and ""
# Inputs that share a scale. None, which most configs write as -1, is all of them.
_GroupSize = Annotated[PositiveInt | None, BeforeValidator(lambda n: None if n == -1 else n)]
_GptqLayout = Annotated[Literal["gptq", "gptq_v2"], _Lower]
_AwqLayout = Annotated[Literal["gemm"], _Lower]
_CompressedLayout = Literal[
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
    "dense",
]


class Format(BaseModel):
    title: ClassVar[str]


class Mxfp4(Format):
    title = "MXFP4"


class Fp8(Format):
    title = "FP8"

    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    expert_dtype: Literal["fp8"] = "fp8"
    weight_scale_semantics: _Off = None  # GPTQModel's FP8 divides by its scales


class Awq(Format):
    title = "AWQ"

    bits: Literal[4] = Field(default=4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: _GroupSize = Field(
        default=128, validation_alias=AliasChoices("group_size", "q_group_size")
    )
    zero_point: Literal[True] = True
    version: _AwqLayout = "gemm"
    format: _AwqLayout = "gemm"
    backend: str | None = Field(default=None, exclude=True)
    rotation: _Off = None
    adapter: _Off = None

    @field_validator("backend")
    @classmethod
    def _is_only_a_kernel(cls, name: str | None) -> str | None:
        if name == "llm-awq":
            raise ValueError("it has a layout of its own")
        return name


class GptqOverride(BaseModel):
    """What GPTQModel may set for the layers that match a pattern."""

    bits: Literal[2, 3, 4, 8] | None = None
    adapter: _Off = None


class Gptq(Format):
    title = "GPTQ"

    bits: Literal[2, 3, 4, 8]
    group_size: _GroupSize = None
    desc_act: bool = False
    checkpoint_format: _GptqLayout = Field(
        default="gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )
    dynamic: dict[str, GptqOverride] | None = None
    pack_dtype: Literal["int32"] = "int32"
    is_marlin_format: _Off = None
    rotation: _Off = None  # which needs a Hadamard transform at run time
    adapter: _Off = None  # EoRA's correction, in a file of its own


class CompressedWeights(BaseModel):
    num_bits: int = Field(default=8, ge=1, le=8)
    type: Annotated[Literal["int", "float"], _Lower] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "tensor_group", "block"] | None = None
    group_size: _GroupSize = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    actorder: bool | str | None = None
    dynamic: _Off = None

    @field_validator("block_structure", mode="before")
    @classmethod
    def _split(cls, value: object) -> object:
        return value.split("x") if isinstance(value, str) else value  # early releases' "128x128"


class CompressedGroup(BaseModel):
    weights: CompressedWeights | None = None
    format: _CompressedLayout | None = None


class Sparsity(BaseModel):
    format: Literal["dense"] = "dense"  # in which pruned weights are stored as zeros


class Transform(BaseModel):
    """These are multiplied into the stored weights. The others apply at run time."""

    location: Literal["weight_input", "weight_output"]


class TransformGroup(BaseModel):
    apply: list[Transform] = []


class Transforms(BaseModel):
    config_groups: dict[str, TransformGroup] = {}


class CompressedTensors(Format):
    title = "compressed-tensors"

    transform_config: Transforms | None = None
    sparsity_config: Sparsity | None = None
    config_groups: dict[str, CompressedGroup] = {}
    format: _CompressedLayout = Field(default="dense", validate_default=True)

    @field_validator("format")
    @classmethod
    def _has_rounded_weights(cls, layout: str, info: ValidationInfo) -> str:
        groups = info.data.get("config_groups", {}).values()
        if any(each.weights and (each.format or layout) == "dense" for each in groups):
            raise ValueError("its weights are stored as floats, to be rounded at run time")
        return layout

    @property
    def schemes(self) -> list[CompressedWeights]:
        return [group.weights for group in self.config_groups.values() if group.weights]


# By `quant_method`.
FORMATS: Mapping[str, type[Format]] = {
    "mxfp4": Mxfp4,
    "fp8": Fp8,
    "fbgemm_fp8": Fp8,
    "compressed-tensors": CompressedTensors,
    "awq": Awq,
    "gptq": Gptq,
}
