"""Keeps the time that tests spend on lowering ExecuTorch programs low."""

import hashlib
from importlib.metadata import version
from pathlib import Path

import pytest

import kvrelay.export

# These families' towers need programs that the fast tests have not lowered, or take long to export.
SLOW_TO_LOWER = ("llava", "mllama", "qwen3_5", "qwen3_vl", "qwen3_5_moe", "qwen3_vl_moe")
# To keep `make test` short, gpt-oss stands in it for all the mixtures of experts.
ONLY_IN_SLOW_TESTS = (
    *("granite_moe", "mixtral", "qwen3_moe", "qwen3_5_moe", "qwen3_vl_moe", "lfm2_moe"),
    *("gemma4_moe", "gemma4_unified"),
)
# The exported backend traces every bundle anew, for seconds. The fast tests run it on "llama".
SLOW_TO_TRACE = (*SLOW_TO_LOWER, "llama2", "llama3", "smolvlm")
# All that decides a lowered program, beside what the program cache's own key holds.
LOWERING_SOURCES = ("export/lowering.py", "export/quantization.py", "models/*block*.py")


def on_executorch(families):
    """As the parameters of a test that has no `backend`, and so is not marked by its name."""
    return marking_slow(families, SLOW_TO_LOWER)


def marking_slow(families, others=()):
    slow = {*ONLY_IN_SLOW_TESTS, *others}
    return [pytest.param(f, marks=[pytest.mark.slow] * (f in slow)) for f in families]


def programs_name():
    """Programs outlive a run, in pytest's cache, until the code that lowers them changes."""
    root = Path(kvrelay.export.__file__).parents[1]
    digest = hashlib.sha256(f"{version('torch')} {version('torchao')}".encode())
    for path in sorted(path for pattern in LOWERING_SOURCES for path in root.glob(pattern)):
        digest.update(path.read_bytes())
    return f"programs-{digest.hexdigest()[:12]}"


def program_or_skip(piece, scheme):
    from kvrelay.export.xnnpack import program_folder

    if not (folder := program_folder(piece, scheme)).exists():
        pytest.skip("its programs are not lowered yet: `make test` does that")
    return folder


def lower_pieces(model, backwards):
    from kvrelay.export.quantization import Int8Scheme
    from kvrelay.export.source import open_source
    from kvrelay.export.xnnpack import lowered_program, matmuls_of
    from kvrelay.hub.options import ExportOptions
    from kvrelay.models.blocks import is_tower_layer
    from kvrelay.models.pieces import Piece

    parts = open_source(str(model), ExportOptions()).parts()
    pieces = [
        matmul
        for _, part in parts
        if isinstance(part, Piece) and is_tower_layer(part.options)
        for matmul in matmuls_of(part).values()
    ]
    for piece in reversed(pieces) if backwards else pieces:
        lowered_program(piece, Int8Scheme())
