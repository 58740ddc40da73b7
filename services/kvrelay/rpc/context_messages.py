"""A context's history as the bytes that a decode worker keeps, and back."""

import json
from dataclasses import asdict

from kvrelay.core.request import Chat, Image, Message
from kvrelay.prompt.contexts import History, Turn
from kvrelay.rpc.public_messages import ROLES, chat_from_proto, image_to_proto
from kvrelay.rpc.worker_messages import prompt_from_proto, prompt_to_proto
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2

_ROLE_NUMBERS = {role: number for number, role in ROLES.items()}


def history_to_bytes(history: History) -> bytes:
    turns = [worker_pb2.Turn(chat=_chat(chat), position=at) for chat, at in history.turns]
    message = worker_pb2.History(prompt=prompt_to_proto(history.prompt), turns=turns)
    return message.SerializeToString()


def history_from_bytes(data: bytes) -> History:
    message = worker_pb2.History.FromString(data)
    turns = tuple(Turn(chat_from_proto(turn.chat), turn.position) for turn in message.turns)
    return History(prompt_from_proto(message.prompt), turns)


def _chat(chat: Chat) -> pb.Chat:
    variables = dict(chat.chat_template_kwargs)
    return pb.Chat(
        messages=map(_message, chat.messages),
        chat_template_kwargs=json.dumps(variables, ensure_ascii=False, separators=(",", ":")),
        tools=[pb.Tool(**asdict(tool)) for tool in chat.tools],
        reasoning_effort=chat.reasoning_effort or "",
    )


def _message(message: Message) -> pb.Message:
    return pb.Message(
        role=_ROLE_NUMBERS[message.role],
        parts=[
            pb.Part(image=image_to_proto(part)) if isinstance(part, Image) else pb.Part(text=part)
            for part in message.parts
        ],
        reasoning=message.reasoning,
        tool_calls=[pb.ToolCall(**asdict(call)) for call in message.tool_calls],
        tool_call_id=message.tool_call_id,
    )
