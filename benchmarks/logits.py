"""An engine's logits for a whole prompt, which no request can ask for."""

from dataclasses import replace

import torch

from kvrelay.core.job import Job, Prompt
from kvrelay.engine.engine import Engine


def prompt_logits(
    engine: Engine, prompt: Prompt, chunk_size: int = 128, last: int | None = None
) -> torch.Tensor:
    """The logits at every position, or the `last` few, as [position, vocabulary].

    They are computed afresh: the prefix cache is neither read nor filled.
    """
    rows, first = [], len(prompt) - (last or len(prompt))
    with engine.hold(Job(replace(prompt, cache_salt="\0scoring"))) as sequence:
        while sequence.needs_images:
            engine.images.advance(sequence)
        while count := min(
            sequence.num_uncomputed_tokens, chunk_size, engine.cache.max_chunk(sequence)
        ):
            wanted = min(max(sequence.num_computed_tokens + count - first, 0), count)
            segment = replace(engine.text.segment(sequence, count), outputs=wanted)
            if len(hidden := engine.decoder.forward([segment])):
                rows.append(engine.decoder.logits(hidden))
            sequence.num_computed_tokens += count
            engine.cache.slide_windows(sequence)
    return torch.cat(rows)
