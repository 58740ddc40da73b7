"""A draft finds its place in the saved text again, whatever tokens the answer took to get there."""

import pytest

from kvrelay.cli.verify.drafting import SavedDrafter
from kvrelay.core.job import Job, Prompt
from kvrelay.engine.sequence import Sequence
from kvrelay.tokenizer.tokenizer import Tokenizer

TEXT = "Once upon a time there was a little cat. Once upon a time there was a café by the river."


@pytest.mark.parametrize(
    ("pieces", "rest"),
    [
        (["On", "c", "e up"], "on a time there was a little"),
        ([" Once"], " upon a time there was a little"),
        (["<think>", "\n", "Once upon"], " a time there was a little"),
        (["I wonder about the river. ", TEXT[:35]], " cat. Once upon"),
        ([TEXT[:50]], " a time there was a café"),
        ([TEXT[:30], "\\", TEXT[32:38]], "t. Once upon"),
    ],
    ids=["other tokens", "a space", "markup", "hidden reasoning", "a repeat", "an escape"],
)
def test_the_next_draft_is_the_rest_of_the_text(bundle_of, pieces, rest):
    tokenizer = Tokenizer.load(bundle_of("llama").prompt_folder)
    drafter, sequence = SavedDrafter(TEXT, tokenizer, 512), Sequence(Job(Prompt((1,))))

    for piece in pieces:
        sequence.token_ids += tokenizer.encode_exactly(piece)
        draft = drafter.draft(sequence, 100, 1)

    assert tokenizer.decode(draft).startswith(rest)
