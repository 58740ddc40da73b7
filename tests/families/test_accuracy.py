"""Each family's logits against transformers', up to the end of its context and on each backend.

tests/engine/test_logits.py does this for the Llamas and their towers.
"""

from itertools import product

import pytest

from kvrelay.backends.executorch import runs_packed
from kvrelay.export.quantization import Int8Scheme
from kvrelay.export.source import open_source
from kvrelay.export.writers import check_piece
from kvrelay.export.xnnpack import write_program
from kvrelay.hub.options import ExportOptions
from kvrelay.models.pieces import Piece
from kvrelay.prompt.prompter import Prompter
from tests.families.variants import IDS, LONG_CHAT, LONG_IDS, MOST_KL, REROUTED, chat_kl, text_kl
from tests.support.lowering import marking_slow
from tests.support.tiny_decoders import DECODERS, ROUTED, TOWERS
from tests.support.tiny_models import FAMILIES

# Between them, their pieces have all that any family's have, as a test below checks.
ON_XNNPACK = ("smolvlm", "qwen2", "gemma4", "qwen3_5")
PIECES_ON_XNNPACK = [("mllama", "text.1.out"), ("mllama", "vision.2"), ("llava", "vision.1")]
DENSE = [family for family in DECODERS if family not in ROUTED]  # no traced program has experts


def assert_close(bundle, model, family, most):
    assert text_kl(bundle, model, IDS) < most
    spared = REROUTED if family in ROUTED and bundle.backend == "eager" else 0
    assert text_kl(bundle, model, LONG_IDS, spared) < most
    if family in TOWERS:
        assert len(Prompter.from_bundle(bundle).prompt(LONG_CHAT)) >= 2000
        assert chat_kl(bundle, model, LONG_CHAT, spared) < most


@pytest.mark.parametrize("family", marking_slow(DECODERS))
def test_int8_matches_transformers(model_of, exported, family):
    """test_decoders.py has the same for float32."""
    model = model_of(family)
    assert text_kl(exported(model, text_only=family in TOWERS), model) < MOST_KL["executorch"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "backend"), [*product(DENSE, MOST_KL), *product(ROUTED, ("eager", "executorch"))]
)
def test_each_backend_matches_transformers_over_the_whole_context(
    model_of, bundle_of, family, backend
):
    assert_close(bundle_of(family, backend), model_of(family), family, MOST_KL[backend])


@pytest.mark.slow
@pytest.mark.parametrize("family", ON_XNNPACK)
def test_xnnpack_programs_match_transformers(model_of, exported, family):
    model, most = model_of(family), MOST_KL["executorch"]
    bundle = exported(model, kernels="xnnpack")
    assert not any(map(runs_packed, bundle.pieces.values()))
    assert_close(bundle, model, family, most)
    if bundle.config.vision:
        assert chat_kl(bundle, model) < most


def pieces_of(model):
    parts = open_source(str(model), ExportOptions()).parts()
    return {name: part for name, part in parts if isinstance(part, Piece)}


@pytest.mark.slow
@pytest.mark.parametrize(("family", "name"), PIECES_ON_XNNPACK)
def test_a_whole_piece_on_xnnpack_matches_its_source(model_of, tmp_path, family, name):
    piece = pieces_of(model_of(family))[name]
    check_piece(name, piece, write_program(name, piece, Int8Scheme(), tmp_path)[1], 0.05)


def test_what_is_tried_on_xnnpack_takes_every_branch_of_the_blocks(model_of):
    """A piece's tensors and options choose its branches in models/blocks.py."""

    def branches(pieces):
        return {
            (it.kind, name)
            for it in pieces
            for name in (*it.tensors(), *it.options, it.options.get("activation"))
        }

    pieces = {family: pieces_of(model_of(family)) for family in (*FAMILIES, *DENSE)}
    tried = [it for family in ON_XNNPACK for it in pieces[family].values()]
    tried += [pieces[family][name] for family, name in PIECES_ON_XNNPACK]
    assert branches(it for own in pieces.values() for it in own.values()) == branches(tried)
