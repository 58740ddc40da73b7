"""Finds the two halves of a MODEL that is an adapter, and says what to do about a bad base."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from kvrelay.core.errors import ModelError, shorten
from kvrelay.export.adapter_base import BASE_KEY, is_adapter, local_base, named_base
from kvrelay.export.formats import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from kvrelay.export.location import Location
from kvrelay.export.options import ExportWarning
from kvrelay.models.checkpoints.adapter_config import AdapterConfig
from kvrelay.models.checkpoints.adapter_tensors import Adapter


def open_adapter(given: Location) -> Adapter | None:
    """None for a whole model. What cannot be merged is refused here, before the base is fetched."""
    if not (given.folder / ADAPTER_CONFIG).is_file():
        return None
    if not is_adapter(given.folder, given.file_names()):
        warnings.warn(
            f"{given.model} holds both whole weights and an adapter. The weights are exported as "
            "they are, since they usually have the adapter merged in. If these do not, put the "
            "adapter_* files in a folder of their own, and give that.",
            ExportWarning,
            stacklevel=1,
        )
        return None
    config = AdapterConfig.read(given.folder / ADAPTER_CONFIG)
    return Adapter(config, given.weights(ADAPTER_WEIGHTS))


def find_base(adapter: Location) -> Location:
    name, revision = named_base(adapter.folder)
    # A path in an adapter from the Hub is one on its author's machine.
    if adapter.commit is None and (folder := local_base(adapter.folder)):
        return Location(str(folder), folder)
    try:
        validate_repo_id(name)
    except HFValidationError:
        cause = f"{shorten(name, 200)} is neither a folder here nor a Hugging Face id"
        raise ModelError(cause if name else "the adapter does not name it") from None
    return Location.on_hub(name, revision)


@contextmanager
def blaming_the_base(adapter: Location) -> Iterator[None]:
    """The user never typed the base's name, so an error must say where it is from."""
    try:
        yield
    except ModelError as error:
        how = f"set {BASE_KEY} (and revision) in {adapter.folder / ADAPTER_CONFIG}"
        if adapter.commit:
            how = (
                f"run `hf download {adapter.model} --local-dir DIR`, set {BASE_KEY} "
                f"(and revision) in DIR/{ADAPTER_CONFIG}, and give DIR"
            )
        raise ModelError(
            f"{adapter.model} is an adapter whose base cannot be used: {error}. "
            f"To name another id or folder as the base, {how}"
        ) from error
