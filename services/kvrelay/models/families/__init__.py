"""The model families. Each module here defines one, as `FAMILY`, and is found by being here."""

import pkgutil
from importlib import import_module

from kvrelay.core.errors import ModelError, shorten
from kvrelay.models.family import Family


def all_families() -> list[Family]:
    modules = pkgutil.iter_modules(__path__, f"{__name__}.")
    return [import_module(module.name).FAMILY for module in modules]


def family_named(name: str) -> Family:
    for family in all_families():
        if family.name == name:
            return family
    raise ModelError(f"this release does not know the model family {shorten(name)}")


def family_of(model_type: object) -> Family:
    """The family for the `model_type` of a Hugging Face config."""
    for family in all_families():
        if model_type in family.model_types:
            return family
    supported = ", ".join(name for family in all_families() for name in family.model_types)
    raise ModelError(
        f"the architecture {shorten(model_type)} is not supported; kvrelay runs {supported}"
    )
