"""The log probabilities of a prompt's own tokens, from the hidden rows of one chunk."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from kvrelay.core.errors import ComputeError
from kvrelay.core.job import Logprobs, Scores
from kvrelay.engine.sampler import Row, logprobs_of
from kvrelay.engine.sequence import Sequence
from kvrelay.models.decoder import Decoder
from kvrelay.models.decoder_parts import HEAD_ROWS


def score_rows(decoder: Decoder, sequence: Sequence, hidden: Tensor) -> Scores | ComputeError:
    """`hidden` are the sequence's next scoring rows. Only a few rows' logits exist at a time."""
    first = max(sequence.filled, sequence.scoring_rows.start) + 1
    tokens = iter(sequence.token_ids[first : first + len(hidden)])
    positions = []
    for rows in hidden.split(HEAD_ROWS):
        for logits in decoder.logits(rows).numpy():
            if not np.isfinite(logits.max()):
                return ComputeError("the model's logits are not finite numbers")
            positions.append(_logprobs(logits, next(tokens), sequence.job.logprobs or 0))
    return Scores(tuple(positions))


def _logprobs(logits: Row, token: int, alternatives: int) -> Logprobs:
    if token < len(logits):
        rank = 1 + int(np.count_nonzero(logits > logits[token]))
        return replace(logprobs_of(logits, token, alternatives), rank=rank)
    # A model can read a token that it cannot write, such as the one that stands for an image.
    return Logprobs(-np.inf, logprobs_of(logits, 0, alternatives).top, len(logits) + 1)
