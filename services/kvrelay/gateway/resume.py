"""Takes up an answer that another call began. The client holds all the state that this needs."""

from dataclasses import dataclass, replace

import xxhash

from kvrelay.core.errors import InvalidRequestError, MismatchError
from kvrelay.core.fingerprint import Fingerprint
from kvrelay.core.job import FinishReason, Job, Prompt, Token
from kvrelay.core.request import Request
from kvrelay.output.events import Delta
from kvrelay.output.reader import AnswerReader
from kvrelay.rpc.worker_messages import decode_request


@dataclass(frozen=True)
class ResumePoint:
    """The fields are inference.proto's."""

    seed: int
    token_ids: tuple[int, ...] = ()
    finish_reason: FinishReason | None = None
    digest: bytes = b""
    resumes: int = 0
    numerics: str = ""


def digest_of(request: Request, job: Job, fingerprint: Fingerprint) -> bytes:
    """Covers what decides an answer's tokens and text, short of its length."""
    bare = replace(job, prompt=Prompt(job.prompt.token_ids), max_tokens=0, prediction=())
    digest = xxhash.xxh3_64(decode_request(bare, fingerprint).SerializeToString(deterministic=True))
    digest.update(ascii(request.stop).encode())
    for placed in job.prompt.images:
        digest.update(placed.image.data)
    return digest.digest()


def replay(point: ResumePoint, digest: bytes, job: Job, reader: AnswerReader) -> list[Delta]:
    """Bring `reader` to where the lost stream's was. Returns the deltas that the client has."""
    if point.digest not in (b"", digest):
        raise MismatchError(
            "the answer cannot be resumed here: the request has changed, or this gateway has "
            "another model, template, date or sampling defaults"
        )
    count = len(point.token_ids)
    if count > job.max_tokens:
        raise InvalidRequestError(
            f"the resume point has {count} tokens, and the answer can have {job.max_tokens}"
        )
    ending = point.finish_reason or (FinishReason.LENGTH if count == job.max_tokens else None)
    deltas = []
    for number, token_id in enumerate(point.token_ids, 1):
        if reader.finish_reason:
            raise InvalidRequestError("the resume point has tokens after the answer's stop string")
        try:
            deltas.append(reader.read(Token(token_id, ending if number == count else None)))
        except (ValueError, LookupError, AssertionError):  # it counts on a grammar's work
            raise InvalidRequestError(
                f"token {number} of the resume point cannot be part of this request's answer"
            ) from None
    return deltas
