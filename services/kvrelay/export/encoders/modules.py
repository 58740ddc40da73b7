"""Reads what a model's sentence-transformers files say comes after its last layer."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from kvrelay.core.config import TextConfig, require_supported
from kvrelay.core.encoder_config import EncoderConfig, HeadStep, Pooling, Task
from kvrelay.core.errors import ModelError, shorten
from kvrelay.core.files import read_json, read_text
from kvrelay.hub.files import MODULES, Location, weights_names
from kvrelay.models.checkpoints.checkpoint import FolderCheckpoint
from kvrelay.models.pieces import Affine
from kvrelay.models.pooling import HeadLayer, dense
from kvrelay.models.transformers_config import Fields
from kvrelay.models.weights import StandardWeights

SETTINGS = "config_sentence_transformers.json"
_ACTIVATIONS = {
    "Identity": "identity",
    "Tanh": "tanh",
    "Sigmoid": "sigmoid",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "silu",
}
_POOLING_KEYS = {
    Pooling.CLS: "cls_token",
    Pooling.MAX: "max_tokens",
    Pooling.MEAN: "mean_tokens",
    Pooling.MEAN_SQRT_LEN: "mean_sqrt_len_tokens",
    Pooling.WEIGHTED_MEAN: "weightedmean_tokens",
    Pooling.LAST_TOKEN: "lasttoken",
}


def is_encoder(folder: Path, fields: Fields, text: TextConfig) -> bool:
    """Whether a model embeds or reranks. `fields` is its config.json."""
    return text.is_two_way or _is_classifier(fields) or (folder / MODULES).is_file()


def read_settings(folder: Path, name: str) -> dict[str, Any]:
    """One of sentence-transformers' files, none of which counts without a modules.json."""
    return read_json(folder / name, optional=True) if (folder / MODULES).is_file() else {}


def _is_classifier(fields: Fields) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in _architectures(fields))


def _architectures(fields: Fields) -> list[str]:
    return fields.get("architectures") or []


@dataclass
class Modules:
    """`files` are the weights that were read beside the model's own."""

    width: int
    task: Task = Task.EMBED
    pooling: tuple[Pooling, ...] = ()
    pools_prompt: bool = True
    head: list[HeadLayer] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)

    @property
    def config(self) -> EncoderConfig:
        steps = tuple(layer.step for layer in self.head)
        return EncoderConfig(self.task, self.pooling, steps, self.width, self.pools_prompt)


def read_modules(model: Location, fields: Fields, weights: StandardWeights) -> Modules:
    """With no modules.json, a classifier reranks and any other model pools by the mean."""
    settings = read_settings(model.folder, SETTINGS)
    kind = require_supported(settings, "model_type", "SentenceTransformer", "CrossEncoder", None)
    found = Modules(weights.config.hidden_size)
    for name, folder in _listed(model):
        if name != "Pooling" and name != "LogitScore" and not found.pooling:
            raise ModelError(
                f"{model.model} has a {name} module before any pooling, and so a vector for each "
                "token; kvrelay runs models that give one vector or one score for a text"
            )
        try:
            _READERS[name](found, read_json(folder / "config.json", optional=True), folder, weights)
        except (KeyError, TypeError, ValueError) as error:
            raise ModelError(f"cannot use {folder / 'config.json'}: {error!r}") from error
    if not found.pooling and _is_classifier(fields):
        pooling, found.head = weights.classifier(fields)
        found.task, found.pooling, found.width = Task.RERANK, (pooling,), 1
    if found.task is Task.RERANK or kind == "CrossEncoder":
        _end_with_score(found, settings, fields)
    elif not found.pooling:
        _require_bare(model, fields)
        found.pooling = (Pooling.MEAN,)
    found.width = min(found.width, settings.get("truncate_dim") or found.width)
    return found


def _require_bare(model: Location, fields: Fields) -> None:
    for name in _architectures(fields):
        if re.search("For(Token|Question|Multiple)", name):
            raise ModelError(
                f"{model.model} is a {name}; kvrelay runs such a family to embed or to rerank only"
            )


def _listed(model: Location) -> Iterator[tuple[str, Path]]:
    """The class and the folder of each module after the transformer."""
    if not (path := model.folder / MODULES).is_file():
        return
    try:
        modules = [(str(each["type"]), str(each["path"])) for each in json.loads(read_text(path))]
    except (KeyError, TypeError, ValueError) as error:
        raise ModelError(f"{path} must list modules, each with a type and a path") from error
    for index, (kind, folder) in enumerate(modules):
        package, name = kind.partition(".")[0], kind.rpartition(".")[2]
        known = [*_READERS, "Dropout"] if index else ["Transformer"]
        if package != "sentence_transformers" or name not in known:
            raise ModelError(
                f"{model.model} has the module {shorten(kind, 100)}, which kvrelay does not run; "
                f"it runs a Transformer, followed by any of {', '.join(_READERS)}"
            )
        if index and name != "Dropout":
            yield name, model.module_folder(folder, has_weights=name in ("Dense", "LayerNorm"))


def _pooling(found: Modules, config: Fields, folder: Path, weights: StandardWeights) -> None:
    config = read_json(folder / "config.json")  # which this module cannot do without
    flagged = [mode for mode, key in _POOLING_KEYS.items() if config.get(f"pooling_mode_{key}")]
    modes = config.get("pooling_mode") or flagged or Pooling.MEAN
    found.pooling = tuple(map(Pooling, [modes] if isinstance(modes, str) else modes))
    found.pools_prompt = bool(config.get("include_prompt", True))
    found.width *= len(found.pooling)


def _dense(found: Modules, config: Fields, folder: Path, weights: StandardWeights) -> None:
    stored, shape = _module_weights(found, folder), (config["out_features"], found.width)
    skip = None
    if config.get("use_residual"):
        is_square = shape[0] == shape[1]
        skip = torch.eye(found.width) if is_square else stored.tensor("residual.weight", *shape)
    activation = _activation(config.get("activation_function", "Tanh"))
    step = HeadStep("dense", activation, skips=skip is not None)
    found.head.append(HeadLayer.of(step, stored.affine("linear", *shape), skip))
    found.width = shape[0]


def _layer_norm(found: Modules, config: Fields, folder: Path, weights: StandardWeights) -> None:
    norm = _module_weights(found, folder).affine("norm", found.width)
    found.head.append(HeadLayer.of(HeadStep("layer_norm"), norm))


def _normalize(found: Modules, config: Fields, folder: Path, weights: StandardWeights) -> None:
    found.head.append(HeadLayer(HeadStep("normalize"), {}))


def _logit_score(found: Modules, config: Fields, folder: Path, weights: StandardWeights) -> None:
    """The logit of "yes" minus that of "no", at the last token."""
    text, (_, matrix) = weights.config, weights.head()
    if text.logit_cap:
        raise ModelError("a reranker with capped logits is not supported")

    def row(token: int) -> torch.Tensor:
        if not 0 <= token < text.vocab_size:
            raise ValueError(f"the model has no token {token}")
        return matrix.read(slice(token, token + 1)) * text.logit_scale

    true, false = config["true_token_id"], config.get("false_token_id")
    found.head.append(dense(Affine(row(true) if false is None else row(true) - row(false))))
    found.task, found.pooling, found.width = Task.RERANK, (Pooling.LAST_TOKEN,), 1


_READERS = {
    "Pooling": _pooling,
    "Dense": _dense,
    "LayerNorm": _layer_norm,
    "Normalize": _normalize,
    "LogitScore": _logit_score,
}


def _module_weights(found: Modules, folder: Path) -> FolderCheckpoint:
    path = Location(str(folder), folder).weights(weights_names({}))
    found.files.append(path)
    return FolderCheckpoint(path, tied=False)


def _end_with_score(found: Modules, settings: Fields, fields: Fields) -> None:
    if found.width != 1:
        raise ModelError(f"a reranker must give one score, and this model gives {found.width}")
    named = (
        settings.get("activation_fn")
        or (fields.get("sentence_transformers") or {}).get("activation_fn")
        or fields.get("sbert_ce_default_activation_function")
    )
    found.task = Task.RERANK
    found.head.append(dense(Affine(torch.ones(1, 1)), _activation(named or "Sigmoid")))


def _activation(name: object) -> str:
    """From the name of a class in torch.nn."""
    fields = {"activation": str(name).rpartition(".")[2]}
    return _ACTIVATIONS[require_supported(fields, "activation", *_ACTIVATIONS)]
