"""Fetches a bundle from the Hub. It is served from Hugging Face's cache, and never copied."""

import filecmp
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from kvrelay.core.bundle import MANIFEST, Bundle, is_bundle
from kvrelay.core.errors import ModelError
from kvrelay.core.hub_origin import HubOrigin
from kvrelay.hub.files import META_SUFFIXES, Location, is_id

logger = logging.getLogger(__name__)


def find_on_hub(model: str, revision: str | None) -> Location | None:
    """The repository, with its manifest downloaded, if `model` is the Hub id of a bundle."""
    if Path(model).exists() or not is_id(model) or model.endswith(META_SUFFIXES):
        return None
    found = Location.on_hub(model, revision)
    if not is_bundle(found.folder):
        return None
    if not HubOrigin.of(found.folder):  # which is all that tells a worker to distrust it
        raise ModelError(
            f"{model} would be trusted as a bundle of your own, since a link in Hugging Face's "
            f"cache leads to {found.folder.resolve()}; name the link's target "
            f"{found.folder.parents[1].name}, or move the whole cache with HF_HOME"
        )
    return found


def download_bundle(found: Location, only: str = "") -> Bundle:
    """Fetch the files that the manifest lists, or those in the folder `only`, and no others."""
    names = [name for name in Bundle.read(found.folder).files if name.startswith(only)]
    logger.info("Using the bundle %s at commit %s", found.model, found.commit)
    try:
        found.fetch([MANIFEST, *names], ignored=None)
    except ModelError as error:
        # Reading the manifest moved the cache's branch to a commit whose files may not be here.
        cached = list(_downloaded(found.folder.parent, only))
        for bundle in cached:
            if filecmp.cmp(bundle.path / MANIFEST, found.folder / MANIFEST, shallow=False):
                return bundle
        if cached:
            raise ModelError(
                f"{error}. The cache has a different bundle of {found.model}; to use that one, "
                f"give --revision {cached[0].path.name}"
            ) from error
        raise
    return Bundle.open(found.folder, only)


def _downloaded(snapshots: Path, only: str) -> Iterator[Bundle]:
    """The commits that the cache has whole, from the last one downloaded."""
    for folder in sorted(snapshots.iterdir(), key=os.path.getmtime, reverse=True):
        with suppress(ModelError):
            yield Bundle.open(folder, only)


def source_model(model: str) -> str:
    """The model that a bundle says it was exported from. For any other MODEL, that itself."""
    with suppress(ModelError):  # loading it gives the cause, unless the bundle cache has it
        if found := find_on_hub(model, None):
            return Bundle.read(found.folder).model
    return Bundle.read(Path(model)).model if is_bundle(Path(model)) else model
