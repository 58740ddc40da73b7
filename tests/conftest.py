"""Tiny models and their bundles, each built once for the whole run."""

import functools
import os
from pathlib import Path

import pytest
from filelock import FileLock

from kvrelay.core.bundle import BackendName
from kvrelay.export.bundle_cache import cached_bundle_path
from kvrelay.export.options import ExportOptions


@pytest.fixture(scope="session", autouse=True)
def scratch(tmp_path_factory):
    """Keeps tests out of the user's cache. KVRELAY_TEST_CACHE names a folder to reuse instead."""
    folder = Path(os.environ.get("KVRELAY_TEST_CACHE") or tmp_path_factory.mktemp("cache"))
    folder.mkdir(parents=True, exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVRELAY_CACHE", str(folder))
        yield folder


@pytest.fixture(scope="session")
def model_of(scratch):
    from tests.support.tiny_models import write_tiny_model

    def model_of(family, seed=0):
        folder = scratch / f"tiny-{family}-{seed}"
        with FileLock(scratch / "models.lock"):
            if not folder.exists():
                write_tiny_model(family, scratch / "draft", seed=seed).rename(folder)
        return folder

    return model_of


@pytest.fixture(scope="session")
def exported(scratch):
    """The bundle of a Hugging Face id or a folder."""
    from kvrelay.export.exporter import export_bundle

    @functools.cache
    def exported(model, backend="executorch"):
        options = ExportOptions(BackendName(backend))
        out = cached_bundle_path(str(model), options)
        return export_bundle(str(model), out, options, keep_existing=True)

    return exported


@pytest.fixture(scope="session")
def bundle_of(model_of, exported):
    return lambda family, backend="executorch", seed=0: exported(model_of(family, seed), backend)
