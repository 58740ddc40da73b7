"""The public gRPC service of a model that generates."""

import asyncio
import traceback
from dataclasses import asdict
from functools import partial

from kvrelay.core.errors import KvrelayError
from kvrelay.core.sampling_defaults import in_force
from kvrelay.gateway import raw_tokens
from kvrelay.gateway.answer import AnswerStream
from kvrelay.gateway.contexts import Contexts
from kvrelay.gateway.gateway import Gateway
from kvrelay.gateway.grpc.messages import (
    delta_response,
    logprobs_message,
    parse_detokenize,
    parse_generate,
    parse_prefill,
    parse_release,
    parse_score,
    parse_tokenize,
    summary_response,
)
from kvrelay.gateway.grpc.servicer import InferenceServicer
from kvrelay.gateway.keys import ApiKeys
from kvrelay.gateway.offload import Parsers
from kvrelay.gateway.scoring import ScoredPrompt
from kvrelay.output.events import Summary
from kvrelay.rpc.calls import CallTracker, Context, Send
from kvrelay.v1 import inference_pb2 as pb


class GenerationServicer(InferenceServicer[Gateway]):
    def __init__(self, gateway: Gateway, calls: CallTracker, keys: ApiKeys) -> None:
        prompter = gateway.prompter
        parsers = Parsers(parse_generate.__module__, warm=prompter.accepts_images)
        super().__init__(gateway, calls, keys, parsers)
        self._contexts = Contexts(gateway)
        own = pb.GetModelInfoResponse(
            accepts_images=prompter.accepts_images,
            eos_token_ids=sorted(prompter.eos_ids),
            tool_format=prompter.tool_format,
            reasons=prompter.reasons,
            sampling_defaults=in_force(prompter.sampling_defaults),
        )
        self._model_info.MergeFrom(own)

    async def Generate(self, _: object, context: Context) -> None:
        async with self._calls.stream(context, "Generate") as send:
            try:
                with self._as_caller(context):
                    await self._answer(context, send)
            except (KvrelayError, asyncio.CancelledError) as error:
                # Free the images first: sending the status blocks if the client does not read.
                _release_frames(error)
                raise

    async def Prefill(self, _: object, context: Context) -> pb.PrefillContextResponse:
        async with self._unary(context, "Prefill"):
            with self._gateway.metrics.counting_failure():
                continuation, terms = await self._read(parse_prefill, context)
            made, usage = await self._contexts.prefill(
                continuation, terms, context.time_remaining()
            )
            return pb.PrefillContextResponse(
                context=pb.ContextPosition(**made._asdict()), usage=pb.Usage(**asdict(usage))
            )

    async def ReleaseContext(self, _: object, context: Context) -> pb.ReleaseContextResponse:
        async with self._unary(context, "ReleaseContext"):
            with self._gateway.metrics.counting_failure():
                id = await self._read(parse_release, context)
                await self._contexts.release(id)
                return pb.ReleaseContextResponse()

    async def Tokenize(self, _: object, context: Context) -> pb.TokenizeResponse:
        async with self._unary(context, "Tokenize"):
            with self._gateway.metrics.counting_failure():
                input = await self._read(parse_tokenize, context)
                ids = await self._gateway.tokenize(input, any_length=True)
                return pb.TokenizeResponse(token_ids=ids)

    async def Detokenize(self, _: object, context: Context) -> pb.DetokenizeResponse:
        async with self._unary(context, "Detokenize"):
            with self._gateway.metrics.counting_failure():
                ids, skip = await self._read(parse_detokenize, context)
                work = partial(raw_tokens.decode, self._gateway.prompter, ids, skip_special=skip)
                return pb.DetokenizeResponse(text=await self._gateway.work_on(ids, work))

    async def Score(self, _: object, context: Context) -> pb.ScoreResponse:
        async with self._unary(context, "Score"):
            with self._gateway.metrics.counting_failure():
                request, start = await self._read(parse_score, context)
            async with self._gateway.score(request, start, context.time_remaining()) as scored:
                return await asyncio.to_thread(self._score_response, scored)

    async def _answer(self, context: Context, send: Send) -> None:
        with self._gateway.metrics.counting_failure():
            asked = await self._read(parse_generate, context)
            resolved = None
            if asked.continuation:
                resolved = await self._contexts.resolve(asked.request, asked.continuation)
        request, prompt = (resolved.request, resolved.prompt) if resolved else (asked.request, None)
        timeout = context.time_remaining()
        async with self._gateway.generate(request, timeout, prompt, asked.resume) as answer:
            summary = await _send_deltas(answer, send)
            if not (resolved and asked.keep):
                await send(summary_response(summary))
                return
        kept = await self._contexts.keep(resolved, answer, asked.keep)
        await send(summary_response(summary, kept))

    def _score_response(self, scored: ScoredPrompt) -> pb.ScoreResponse:
        response = pb.ScoreResponse(
            token_ids=scored.token_ids, usage=pb.Usage(**asdict(scored.answer.usage))
        )
        # One at a time, since protobuf holds the GIL while it copies.
        for position in scored.positions(self._gateway.prompter.tokenizer):
            response.logprobs.append(logprobs_message(position))
        return response


async def _send_deltas(answer: AnswerStream, send: Send) -> Summary:
    is_first = True
    async for event in answer:
        if isinstance(event, Summary):
            summary = event
        else:
            point = answer.resume_point() if is_first or answer.token_ending else None
            await send(delta_response(event, point))
            is_first = False
    return summary


def _release_frames(error: BaseException | None) -> None:
    """Drop the local variables that the tracebacks of `error` and its causes keep alive."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
