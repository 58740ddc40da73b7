"""What kvrelay promises of tool calls, on a real model across the split."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from benchmarks.schemas import fault
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.inference_pb2_grpc import InferenceServiceStub
from tests.support.cluster import TRIES
from tests.support.schemas import SET, TEXT, record
from tests.support.tool_schemas import PATH, SCHEMAS

pytestmark = pytest.mark.slow


@pytest.fixture
def stub(granite):
    with grpc.insecure_channel(granite.gateway.address) as channel:
        yield InferenceServiceStub(channel)
    granite.heal()


def says(role, text, **fields):
    return pb.Message(role=f"ROLE_{role}", parts=[pb.Part(text=text)], **fields)


def forcing(messages, schemas, name, *, seed, temperature, max_tokens):
    tools = [pb.Tool(name=key, parameters=json.dumps(it)) for key, it in schemas.items()]
    return pb.GenerateRequest(
        chat=pb.Chat(messages=messages, tools=tools),
        tool_choice=pb.ToolChoice(mode=pb.TOOL_MODE_REQUIRED, names=[name], parallel=False),
        sampling=pb.SamplingParams(seed=seed, temperature=temperature),
        max_tokens=max_tokens,
    )


def test_200_forced_calls_at_a_high_temperature_are_valid_or_cut_short(stub):
    def ask(seed):
        name = list(SCHEMAS)[seed % len(SCHEMAS)]
        question, schemas = [says("USER", "Make something up.")], {name: SCHEMAS[name]}
        request = forcing(question, schemas, name, seed=seed, temperature=1.5, max_tokens=64)
        return name, list(stub.Generate(request))[-1].summary

    with ThreadPoolExecutor(16) as threads:
        answers = list(threads.map(ask, range(200)))
    cut = [it for _, it in answers if it.finish_reason == pb.FINISH_REASON_LENGTH]
    assert 0 < len(cut) < 100
    assert not any(summary.tool_calls for summary in cut)
    for name, summary in answers:
        if summary not in cut:
            [call] = summary.tool_calls
            assert (summary.finish_reason, call.name) == (pb.FINISH_REASON_TOOL_CALLS, name)
            assert not fault(SCHEMAS[name], call.arguments), call


def test_a_worker_killed_inside_the_arguments_changes_no_event(granite, stub):
    schemas = {"save": record("story", story=TEXT | {"minLength": 500, "maxLength": 600})}
    question = [says("USER", "Write a story, and save it.")]
    request = forcing(question, schemas, "save", seed=3, temperature=1, max_tokens=600)
    *calm, calm_end = stub.Generate(request)

    for _ in range(TRIES):  # on a busy machine, the worker may be done before it is killed
        granite.heal()
        logged, events = {worker: len(worker.log) for worker in granite.decode}, []
        stream = stub.Generate(request)
        while sum(len(it.arguments) for e in events for it in e.delta.tool_calls) < 30:
            events.append(next(stream))
        [victim] = [it for it in granite.decode if "decoding from" in it.log[logged[it] :]]
        victim.kill()
        *events, end = [*events, *stream]
        if end.summary.stats.migrations:
            break

    assert end.summary.stats.migrations == 1
    assert events == calm
    assert list(end.summary.tool_calls) == list(calm_end.summary.tool_calls)
    assert end.summary.tool_calls[0].id in [it.id for e in events for it in e.delta.tool_calls]


def test_the_tenth_turn_of_a_loop_comes_from_the_cache(granite, stub):
    schemas = {"read_page": record("page", page={"type": "integer", "minimum": 1, "maximum": 99})}
    messages = [says("USER", "Read the pages of the report one after another, from page 1 on.")]
    for turn in range(1, 11):
        request = forcing(messages, schemas, "read_page", seed=turn, temperature=0, max_tokens=64)
        summary = list(stub.Generate(request))[-1].summary
        [call] = summary.tool_calls
        page = f"Page {turn} says that sales grew by {turn + 2} percent. The report goes on."
        messages += [
            says("ASSISTANT", "", tool_calls=[call]),
            says("TOOL", page, tool_call_id=call.id),
        ]
    assert len(granite.decode) == 2
    assert summary.usage.cached_tokens >= 0.9 * summary.usage.prompt_tokens, summary.usage


def tool(name, description, schema):
    return pb.Tool(name=name, description=description, parameters=json.dumps(schema))


def calls_for(stub, question, *tools):
    request = pb.GenerateRequest(
        chat=pb.Chat(messages=[says("USER", question)], tools=tools),
        sampling=pb.SamplingParams(temperature=0),
        max_tokens=80,
    )
    calls = list(stub.Generate(request))[-1].summary.tool_calls
    return [(call.name, json.loads(call.arguments)) for call in calls]


TIDE = tool("get_tide", "Get the height of the tide.", record("harbour", harbour=TEXT))
TIDE_QUESTION, TIDE_CALL = "How high is the tide at Bergen?", ("get_tide", {"harbour": "Bergen"})
TICKET = "Open a ticket titled Crash with the labels bug and urgent."
METADATA = {"description": "Any key/value pairs"} | record(author=TEXT)


@pytest.mark.parametrize(
    ("offered", "question", "arguments"),
    [
        (
            tool("list_files", "List the files in a folder.", record(folder=PATH)),
            "List the files in the folder src/lib.",
            {"folder": "src/lib"},
        ),
        (
            tool(
                "remove_files",
                "Delete files from the workspace.",
                record(files={"type": "array", "items": record("path", path=PATH)}),
            ),
            "Delete the files notes.txt and old.log from the workspace.",
            {"files": [{"path": "notes.txt"}, {"path": "old.log"}]},
        ),
        *(
            (
                tool("open_ticket", "Open a ticket.", record(*required, title=TEXT, labels=SET)),
                TICKET,
                {"title": "Crash", "labels": ["bug", "urgent"]},
            )
            for required in (["title"], ["title", "labels"])
        ),
        (
            tool("create_note", "Create a note.", record("title", title=TEXT, metadata=METADATA)),
            "Create a note titled Plan with the metadata author Mina and priority high.",
            {"title": "Plan", "metadata": {"author": "Mina", "priority": "high"}},
        ),
    ],
    ids=["look-ahead", "nested look-ahead", "optional set", "required set", "open object"],
)
def test_no_argument_is_withheld(stub, offered, question, arguments):
    assert calls_for(stub, question, offered) == [(offered.name, arguments)]


def test_a_tool_with_a_rule_that_cannot_be_enforced_stops_neither_tool(stub):
    remove = tool("remove_file", "Delete a file.", record("path", path=PATH))
    assert calls_for(stub, TIDE_QUESTION, TIDE, remove) == [TIDE_CALL]
    calls = calls_for(stub, "Delete the file old.log.", TIDE, remove)
    assert calls == [("remove_file", {"path": "old.log"})]


def test_a_sloppy_tool_stops_neither_tool(stub):
    schema = record(
        name={"type": "STRING", "enum": None},
        port={"type": "int"},
        note={"type": "any"},
        rules={"type": "array", "items": {"$ref": "#/$defs/Rule"}},
        rule={"$ref": "#/components/schemas/Rule"},
        limits={"type": "object", "properties": None},
        flags={"type": "object", "properties": []},
    )
    sloppy = tool("add_server", "Add a server.", schema | {"required": None})
    assert calls_for(stub, TIDE_QUESTION, TIDE, sloppy) == [TIDE_CALL]
    [(name, arguments)] = calls_for(stub, "Add the server named web on port 8080.", TIDE, sloppy)
    assert (name, arguments["name"], arguments["port"]) == ("add_server", "web", 8080)
