"""Tells the cached bundles of models that an earlier release may have misread."""

from kvrelay.core.bundle import Bundle
from kvrelay.core.config_files import read_json
from kvrelay.prompt.folder import VOCABULARY_FILES, PromptSettings

# Raise it, and add a rule below, when export is corrected for some models only. Raising
# RECIPE_VERSION would change the fingerprint of every model.
READER_VERSION = 1


def may_be_misread(bundle: Bundle) -> bool:
    """The source is not at hand, so this goes by the kind of model, and errs towards yes."""
    if bundle.reader_version >= READER_VERSION:
        return False
    is_llama_vision = bool(bundle.config.vision and bundle.config.text.cross_layers)
    return is_llama_vision or _tokenizer_may_differ(bundle)


def _tokenizer_may_differ(bundle: Bundle) -> bool:
    """Version 0 skipped added_tokens.json, lstrip and rstrip, and rebuilt two kinds of file."""
    kind = PromptSettings.read(bundle.prompt_folder).tokenizer.format
    if kind != "tokenizers":
        return kind == "sentencepiece"
    fields = read_json(bundle.prompt_folder / VOCABULARY_FILES[kind])
    steps = (fields.get("pre_tokenizer") or {}).get("pretokenizers", [])
    lost_digits = [step["type"] for step in steps] == ["ByteLevel"]
    strips = any(token["lstrip"] or token["rstrip"] for token in fields.get("added_tokens", []))
    return lost_digits or strips or bool(fields["model"].get("byte_fallback"))
