"""Refuses a job that would send native code out of bounds. Workers do not trust the wire."""

from collections.abc import Collection

from kvrelay.core.config import ModelConfig
from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.job import Job, Prompt


def check_job(job: Job, config: ModelConfig, context: int, embedding_rows: int) -> None:
    length = len(job.prompt) + len(job.generated)
    if not job.prompt.token_ids:
        raise InvalidRequestError("the prompt is empty")
    if length >= context:
        raise InvalidRequestError(
            f"the prompt has {length} tokens, which leaves no room in a context of {context}"
        )
    if job.score_from is not None:
        _check_scoring(job, job.score_from)
    elif job.max_tokens <= len(job.generated):
        raise InvalidRequestError(f"max_tokens is {job.max_tokens}, which leaves nothing to do")
    _check_ids("the prompt", job.prompt.token_ids, embedding_rows)
    _check_ids("the answer so far", job.generated, config.text.vocab_size)
    _check_ids("the prediction", job.prediction, config.text.vocab_size)
    _check_ids("logit_bias", job.sampling.logit_bias, config.text.vocab_size)
    if job.prompt.images:
        _check_spans(job.prompt, config)


def _check_scoring(job: Job, start: int) -> None:
    if job.generated or not 1 <= start <= len(job.prompt):
        raise InvalidRequestError(
            f"scoring must start from position 1 to {len(job.prompt)}, and before the answer"
        )


def _check_ids(where: str, ids: Collection[int], limit: int) -> None:
    for token in (min(ids), max(ids)) if ids else ():
        if not 0 <= token < limit:
            raise InvalidRequestError(f"token id {token} in {where} is not from 0 to {limit - 1}")


def _check_spans(prompt: Prompt, config: ModelConfig) -> None:
    vision = config.require_vision()
    fixed = 1 if config.text.cross_layers else vision.positions_per_tile
    reached = 0
    for number, image in enumerate(prompt.images, 1):
        if not image.spans:
            raise InvalidRequestError(f"image {number} has no place in the prompt")
        length = fixed or max(image.spans[0].length, 1)
        if not fixed and image.spans[-1].stop - image.spans[0].start != length * len(image.spans):
            raise InvalidRequestError(f"image {number} needs spans of one length, side by side")
        for span in image.spans:
            if span.start < reached or span.length != length or span.stop > len(prompt):
                raise InvalidRequestError(
                    f"image {number} needs spans of {length} positions, in order, inside the prompt"
                )
            reached = span.stop
