"""Finds a LoRA adapter that is to run beside its base, and checks that it can. Loads no torch."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import safetensors

from kvrelay.core.adapters import ServedAdapter
from kvrelay.core.bundle import Bundle
from kvrelay.core.errors import ModelError, shorten
from kvrelay.core.files import read_json
from kvrelay.core.prompt_settings import PromptSettings
from kvrelay.hub.adapters import local_base, named_base
from kvrelay.hub.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Location
from kvrelay.models.adapters.digest import adapter_digest
from kvrelay.models.adapters.targets import Targets
from kvrelay.models.checkpoints.adapter_changes import AdapterChanges
from kvrelay.models.checkpoints.adapter_config import AdapterConfig
from kvrelay.models.checkpoints.names import unwrapped
from kvrelay.prompt.assets import TOKENIZER_NAMES
from kvrelay.prompt.chat.template import as_id_list, chat_settings, turn_ends
from kvrelay.tokenizer.files import (
    read_added_tokens,
    read_chat_template,
    read_token_names,
    read_tokenizer_file,
)
from kvrelay.tokenizer.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_IMAGE_SETTINGS = ("preprocessor_config.json", "processor_config.json")
_WRITTEN_BY_SAVING = ("transformers_version", "_from_model_config")


def resolve_adapter(name: str, source: str, bundle: Bundle) -> ServedAdapter:
    """`source` is a folder, or a Hugging Face id that is downloaded. `bundle` is the base's."""
    try:
        targets, given = Targets.read(bundle), _locate(source)
        config = AdapterConfig.read(given.folder / ADAPTER_CONFIG)
        weights = given.weights(ADAPTER_WEIGHTS)
        if weights.suffix == ".safetensors":  # a pickle needs torch, so a worker checks it
            _check_tensors(config, weights, targets)
        base = PromptSettings.read(bundle.prompt_folder)
        if base.images and any((given.folder / each).is_file() for each in _IMAGE_SETTINGS):
            logger.warning(
                "Images for the adapter in %s are resized by its base's settings, and not by its "
                "own. If it was trained with others, merge it instead",
                given.folder,
            )
        generation_config = _generation_config(given.folder)
        own = _prompt_settings(given.folder, generation_config, base, bundle)
        has_template = own.chat and own.chat.template != (base.chat and base.chat.template)
        adapter = ServedAdapter(
            *(name, "", given.folder.absolute()),
            generation_config=generation_config,
            prompt_settings=own if has_template or own.tokenizer != base.tokenizer else None,
            size=weights.stat().st_size,
        )
        return replace(adapter, digest=adapter_digest(adapter, config, weights))
    except ModelError as error:
        raise ModelError(f"the adapter {shorten(name)} cannot be served: {error}") from error


def resolve_adapters(sources: Mapping[str, str], bundle: Bundle) -> tuple[ServedAdapter, ...]:
    """`sources` is keyed by the adapters' names."""
    return tuple(resolve_adapter(name, source, bundle) for name, source in sources.items())


def recorded_base(source: str) -> str | None:
    """The folder or Hugging Face id of the model that an adapter says it was trained on."""
    given = _locate(source)
    # A path in an adapter from the Hub is one on its author's machine.
    folder = local_base(given.folder) if given.commit is None else None
    return str(folder or named_base(given.folder)[0]) or None


def _locate(source: str) -> Location:
    given = Location.of(source, None)
    if not (given.folder / ADAPTER_CONFIG).is_file():
        raise ModelError(
            f"{source} has no {ADAPTER_CONFIG}; give the folder or id of an adapter that PEFT saved"
        )
    return given


def _check_tensors(config: AdapterConfig, weights: Path, targets: Targets) -> None:
    try:
        with safetensors.safe_open(weights, "np") as file:
            stored = unwrapped(file.keys())
            shapes = {name: tuple(file.get_slice(it).get_shape()) for name, it in stored.items()}
    except (OSError, safetensors.SafetensorError) as error:
        raise ModelError(f"cannot read the weights in {weights}: {error}") from error

    @cache
    def tensors() -> dict[str, Any]:  # as bytes, since NumPy has no bfloat16
        return dict(safetensors.deserialize(weights.read_bytes()))

    changes = AdapterChanges(config, weights, shapes)
    targets.match(changes, lambda name: not any(tensors()[stored[name]]["data"]))


def _generation_config(folder: Path) -> dict[str, Any]:
    fields = read_json(folder / "generation_config.json", optional=True)
    return {key: value for key, value in fields.items() if key not in _WRITTEN_BY_SAVING}


def _prompt_settings(
    folder: Path, generation_config: dict[str, Any], base: PromptSettings, bundle: Bundle
) -> PromptSettings:
    """The base's, with the adapter's template, and with the tokens that end its answers too."""
    tokenizer = cache(partial(Tokenizer.load, bundle.prompt_folder))  # slow, and often not needed
    names = read_token_names(folder)
    _require_same_tokens(folder, tokenizer, bundle, names.get("pad_token"))
    listed = as_id_list(generation_config.get("eos_token_id"))
    named = [
        each for name, each in base.tokenizer.specials.items() if name == names.get("eos_token")
    ]
    ends = (*named, *listed)
    chat = base.chat
    if template := read_chat_template(folder) or (chat and chat.template):
        variables = {**(chat.variables if chat else {}), **names}
        own = chat_settings(template, base.tokenizer, base.images, variables)
        if not chat or template != chat.template or not set(ends) <= set(base.tokenizer.eos_ids):
            # This also compiles the template, so a broken one fails now and not in a request.
            chat, ends = own, (*ends, *turn_ends(tokenizer(), {}, own))
    eos_ids = tuple(dict.fromkeys((*base.tokenizer.eos_ids, *ends)))
    return replace(base, tokenizer=replace(base.tokenizer, eos_ids=eos_ids), chat=chat)


def _require_same_tokens(
    folder: Path, base: Callable[[], Tokenizer], bundle: Bundle, pad: str | None
) -> None:
    """Compares tokens and not files, which every trainer saves again in its own way.

    A token that a trainer added only to pad its batches is never in a prompt or an answer.
    """
    added = read_added_tokens(folder)
    tokens = {token.id: token.name.encode() for token in added}
    if path := next((folder / it for it in TOKENIZER_NAMES if (folder / it).is_file()), None):
        config = read_json(folder / "tokenizer_config.json", optional=True)
        file, vocabulary = read_tokenizer_file(path, config, added)
        own = Tokenizer(vocabulary, file.settings)
        ids = range(max(vocabulary.size, bundle.config.text.vocab_size))
        tokens = {token: own.token_bytes(token) for token in ids}
    for token, data in tokens.items():
        expected, text = base().token_bytes(token), data.decode(errors="replace")
        if data and data != expected and (expected or text != pad):
            theirs = shorten(expected.decode(errors="replace")) if expected else "no token"
            raise ModelError(
                f"{folder} has another tokenizer than {bundle.name}: token {token} is "
                f"{shorten(text)}, where the base has {theirs}; to merge the adapter instead, "
                "give it as the model"
            )
