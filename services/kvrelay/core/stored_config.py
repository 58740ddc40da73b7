"""A model's config as its bundle stores it, and as its fingerprint hashes it.

A config is written in the oldest format that can say all of it. So a model that an earlier release
could run keeps its fingerprint, and that release can open its bundle.
"""

from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from kvrelay.core.config import ModelConfig, TextConfig, VisionConfig
from kvrelay.core.layers import (
    AttentionLayer,
    ConvLayer,
    CrossAttentionLayer,
    DeltaNetLayer,
    Heads,
    Layer,
    RopeScaling,
    Rotary,
    layer_count,
)

Json = dict[str, Any]
T = TypeVar("T")

_LAYER_KINDS: dict[str, Any] = {
    "attention": AttentionLayer,
    "cross_attention": CrossAttentionLayer,
    "delta_net": DeltaNetLayer,
    "convolution": ConvLayer,
}
# Format 1's fields are spelled out, since one more would change every released fingerprint.
_SHARED = ("hidden_size", "vocab_size", "context", "norm_eps")
_UNIFORM = (
    *("layers", "heads", "kv_heads", "head_dim", "mlp_size"),
    *("rope_theta", "rope_scaling", "cross_layers"),
)
_SCALING = ("factor", "low_freq_factor", "high_freq_factor", "original_context")
_VISION = (
    *("hidden_size", "layers", "heads", "tile_size", "patch_size"),
    *("positions_per_tile", "options"),
)
FIRST_RELEASE_CONTEXT = 8192  # the most that it exported unasked


def identity(config: ModelConfig, *, context_was_chosen: bool) -> Json:
    """What the fingerprint hashes.

    The first release cut a default context to 8,192 and kept the head in one piece. Neither
    changes any KV, so a model that it could export is hashed as it was then.
    """
    context = config.text.context
    if not context_was_chosen:
        context = min(context, FIRST_RELEASE_CONTEXT)
    text = replace(config.text, context=context, head_slices=1)
    as_then = StoredConfig.of(replace(config, text=text))
    return as_then.fields if as_then.version == 1 else StoredConfig.of(config).fields


class StoredConfig(NamedTuple):
    version: int
    fields: Json

    @classmethod
    def of(cls, config: ModelConfig) -> "StoredConfig":
        uniform = _write_uniform(config)
        if uniform and _read_uniform(uniform) == config:
            return cls(1, uniform)
        return cls(4 if _needs_format_4(config.text) else 2, _write_layered(config))

    def read(self) -> ModelConfig:
        return _read_uniform(self.fields) if self.version == 1 else _read_layered(self.fields)


def _write_uniform(config: ModelConfig) -> Json | None:
    """Format 1: one shape and one rotary table, taken to stand for every layer."""
    text = config.text
    layer = next(each for each in text.layers if isinstance(each, AttentionLayer))
    if layer.rotary is None or not isinstance(layer.rotary.scaling, RopeScaling | None):
        return None
    return {
        "family": config.family,
        "text": {
            **_picked(text, _SHARED),
            "layers": len(text.kv_layers),
            "heads": layer.heads.queries,
            "kv_heads": layer.heads.kv,
            "head_dim": layer.heads.size,
            "mlp_size": layer.mlp_size,
            "rope_theta": layer.rotary.theta,
            "rope_scaling": layer.rotary.scaling and _picked(layer.rotary.scaling, _SCALING),
            "cross_layers": list(text.cross_layers),
        },
        "vision": config.vision and _picked(config.vision, _VISION),
    }


def _read_uniform(fields: Json) -> ModelConfig:
    text, vision = fields["text"], fields["vision"]
    if unknown := text.keys() - {*_SHARED, *_UNIFORM}:
        raise ValueError(f"format 1 has no field {min(unknown)!r}")
    heads = Heads(text["heads"], text["kv_heads"], text["head_dim"])
    scaling = RopeScaling(**text["rope_scaling"]) if text["rope_scaling"] else None
    own = AttentionLayer(heads, text["mlp_size"], Rotary(text["rope_theta"], scaling))
    cross = CrossAttentionLayer(heads, text["mlp_size"])
    indices = range(layer_count(text["layers"] + len(text["cross_layers"])))
    layers = tuple(cross if index in text["cross_layers"] else own for index in indices)
    return ModelConfig(
        fields["family"],
        TextConfig(**{name: text[name] for name in _SHARED}, layers=layers),
        VisionConfig(**vision) if vision else None,
    )


def _picked(source: object, names: tuple[str, ...]) -> Json:
    return {name: getattr(source, name) for name in names}


def _write_layered(config: ModelConfig) -> Json:
    """Format 2: each layer under its kind, and no value that is its field's default."""
    kinds = {kind: name for name, kind in _LAYER_KINDS.items()}
    fields = _dump(config)
    layers = config.text.layers
    fields["text"]["layers"] = [{kinds[type(layer)]: _dump(layer)} for layer in layers]
    return fields


def _needs_format_4(text: TextConfig) -> bool:
    """It is written as format 2 is, with words that the readers of that one do not know."""
    is_gated = any(isinstance(each, AttentionLayer) and each.gates for each in text.layers)
    return bool(text.recurrent_layers or is_gated or text.has_image_positions)


def _read_layered(fields: Json) -> ModelConfig:
    entries = (pair for layer in fields["text"]["layers"] for pair in layer.items())
    layers: list[Layer] = [_load(_LAYER_KINDS[kind], layer) for kind, layer in entries]
    return _load(ModelConfig, fields | {"text": fields["text"] | {"layers": layers}})


def _dump(value: object) -> Json:
    from pydantic import TypeAdapter  # late, so that --help does not wait for it

    return TypeAdapter(type(value)).dump_python(value, mode="json", exclude_defaults=True)


def _load(kind: type[T], fields: Json) -> T:
    """A field of a later release is refused, since it would change the answer."""
    from pydantic import TypeAdapter

    return TypeAdapter(kind).validate_python(fields, extra="forbid")
