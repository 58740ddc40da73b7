"""The supported model families."""

from kvrelay.core.errors import ModelError, shorten
from kvrelay.models.families import llama, llava, mllama, smolvlm
from kvrelay.models.family import Family

FAMILIES = (llama.FAMILY, smolvlm.FAMILY, llava.FAMILY, mllama.FAMILY)


def family_named(name: str) -> Family:
    for family in FAMILIES:
        if family.name == name:
            return family
    raise ModelError(f"this release does not know the model family {shorten(name)}")


def family_of(model_type: object) -> Family:
    """The family for the `model_type` of a Hugging Face config."""
    for family in FAMILIES:
        if model_type in family.model_types:
            return family
    supported = ", ".join(name for family in FAMILIES for name in family.model_types)
    raise ModelError(
        f"the architecture {shorten(model_type)} is not supported; kvrelay runs {supported}"
    )
