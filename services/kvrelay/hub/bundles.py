"""Fetches a bundle from the Hub. It is served from Hugging Face's cache, and never copied."""

import logging
from pathlib import Path

from kvrelay.core.bundle import MANIFEST, Bundle, is_bundle
from kvrelay.hub.files import META_SUFFIXES, Location, is_id

logger = logging.getLogger(__name__)


def find_on_hub(model: str, revision: str | None) -> Location | None:
    """The repository, with its manifest downloaded, if `model` is the Hub id of a bundle."""
    if Path(model).exists() or not is_id(model) or model.endswith(META_SUFFIXES):
        return None
    found = Location.on_hub(model, revision)
    return found if is_bundle(found.folder) else None


def download_bundle(found: Location, only: str = "") -> Bundle:
    """Fetch the files that the manifest lists, or those in the folder `only`, and no others."""
    names = [name for name in Bundle.read(found.folder).files if name.startswith(only)]
    logger.info("Using the bundle %s at commit %s", found.model, found.commit)
    found.fetch([MANIFEST, *names], ignored=None)
    return Bundle.open(found.folder, only)


def source_model(model: str) -> str:
    """The model that a bundle says it was exported from. For any other MODEL, that itself."""
    folder = found.folder if (found := find_on_hub(model, None)) else Path(model)
    return Bundle.read(folder).model if is_bundle(folder) else model
