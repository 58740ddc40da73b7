"""The public gRPC methods that generate, score and tokenize."""

import asyncio
import traceback
from dataclasses import asdict
from functools import partial

from kvrelay.core.encoder_config import Task
from kvrelay.core.errors import InvalidRequestError, KvrelayError
from kvrelay.gateway import raw_tokens
from kvrelay.gateway.account import current_account
from kvrelay.gateway.answer import AnswerStream
from kvrelay.gateway.contexts import Contexts
from kvrelay.gateway.fleet.storage import Leases
from kvrelay.gateway.gateway import Gateway
from kvrelay.gateway.grpc.messages import (
    delta_response,
    detokenize_call,
    generate_call,
    logprobs_message,
    prefill_call,
    release_call,
    score_call,
    summary_response,
)
from kvrelay.gateway.grpc.methods import Methods
from kvrelay.gateway.scoring import ScoredPrompt
from kvrelay.output.events import Summary
from kvrelay.rpc.calls import Context, Send
from kvrelay.rpc.public_messages import input_from_proto
from kvrelay.v1 import inference_pb2 as pb


class GenerationMethods(Methods):
    async def Generate(self, _: object, context: Context) -> None:
        async with self._front.calls.stream(context, "Generate") as send:
            try:
                with self._account(context):
                    await self._answer(context, send)
            except (KvrelayError, asyncio.CancelledError) as error:
                # Free the images first: sending the status blocks if the client does not read.
                _release_frames(error)
                raise

    async def Prefill(self, _: object, context: Context) -> pb.PrefillContextResponse:
        async with self._unary(context, "Prefill"):
            with self._front.metrics.counting_failure():
                target, asked = await self._read(pb.PrefillContextRequest, prefill_call, context)
                gateway = await self._front.models.use(target, Task.GENERATE)
            made, usage = await Contexts(gateway).prefill(*asked, context.time_remaining())
            return pb.PrefillContextResponse(
                context=pb.ContextPosition(**made._asdict()), usage=pb.Usage(**asdict(usage))
            )

    async def ReleaseContext(self, _: object, context: Context) -> pb.ReleaseContextResponse:
        """The request names no model, so the workers of each are asked."""
        front = self._front
        async with self._unary(context, "ReleaseContext"):
            with front.metrics.counting_failure():
                front.models.require_task(Task.GENERATE)
                _, id = await self._read(pb.ReleaseContextRequest, release_call, context)
                with front.admission.place(0):
                    await Leases(front.fleet.decode, front.settings.worker_timeout).end(id)
                return pb.ReleaseContextResponse()

    async def Tokenize(self, _: object, context: Context) -> pb.TokenizeResponse:
        async with self._unary(context, "Tokenize"):
            with self._front.metrics.counting_failure():
                target, input = await self._read(pb.TokenizeRequest, input_from_proto, context)
                gateway = self._front.models.choose(target, None)
                if isinstance(gateway, Gateway):
                    ids = await gateway.tokenize(input, any_length=True)
                    return pb.TokenizeResponse(token_ids=ids)
                if not isinstance(input, str):
                    raise InvalidRequestError("this model has no chats; give text to tokenize")
                return pb.TokenizeResponse(token_ids=await gateway.tokenize(input))

    async def Detokenize(self, _: object, context: Context) -> pb.DetokenizeResponse:
        async with self._unary(context, "Detokenize"):
            with self._front.metrics.counting_failure():
                target, (ids, skip) = await self._read(
                    pb.DetokenizeRequest, detokenize_call, context
                )
                gateway = self._front.models.choose(target, Task.GENERATE)
                work = partial(raw_tokens.decode, gateway.prompter, ids, skip_special=skip)
                return pb.DetokenizeResponse(text=await gateway.work_on(ids, work))

    async def Score(self, _: object, context: Context) -> pb.ScoreResponse:
        async with self._unary(context, "Score"):
            with self._front.metrics.counting_failure():
                target, (request, start) = await self._read(pb.ScoreRequest, score_call, context)
                gateway = await self._front.models.use(target, Task.GENERATE)
            async with gateway.score(request, start, context.time_remaining()) as scored:
                return await asyncio.to_thread(_score_response, gateway, scored)

    async def _answer(self, context: Context, send: Send) -> None:
        with self._front.metrics.counting_failure():
            target, asked = await self._read(pb.GenerateRequest, generate_call, context)
            gateway = await self._front.models.use(target, Task.GENERATE)
            resolved = None
            if asked.continuation:
                resolved = await Contexts(gateway).resolve(asked.request, asked.continuation)
        request, prompt = (resolved.request, resolved.prompt) if resolved else (asked.request, None)
        timeout = context.time_remaining()
        receipt = gateway.receipt_for([request])
        async with gateway.generate(request, timeout, prompt, asked.resume, receipt) as answer:
            summary = await _send_deltas(answer, send)
            current_account().free_slot()
            if not (resolved and asked.keep):
                await send(summary_response(summary, gateway.model_name, receipt))
                return
        kept = await Contexts(gateway).keep(resolved, answer, asked.keep)
        await send(summary_response(summary, gateway.model_name, receipt, kept))


def _score_response(gateway: Gateway, scored: ScoredPrompt) -> pb.ScoreResponse:
    usage = pb.Usage(**asdict(scored.answer.usage))
    response = pb.ScoreResponse(token_ids=scored.token_ids, usage=usage)
    # One at a time, since protobuf holds the GIL while it copies.
    for position in scored.positions(gateway.prompter.tokenizer):
        response.logprobs.append(logprobs_message(position))
    return response


async def _send_deltas(answer: AnswerStream, send: Send) -> Summary:
    numerics = None  # in the last point that was sent
    async for event in answer:
        if isinstance(event, Summary):
            summary = event
        else:
            has_news, numerics = answer.numerics != numerics, answer.numerics
            point = answer.resume_point() if has_news or answer.token_ending else None
            await send(delta_response(event, point))
    return summary


def _release_frames(error: BaseException | None) -> None:
    """Drop the local variables that the tracebacks of `error` and its causes keep alive."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
