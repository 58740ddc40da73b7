"""What the client puts on the wire."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from google.protobuf.json_format import MessageToDict

from kvrelay.client import Client, GenerateOptions, Image, InvalidRequestError, Message
from kvrelay.client.requests import generate_request
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import inference_pb2_grpc

ROOT = Path(__file__).parents[2]


def wire(prompt, **options):
    return MessageToDict(generate_request(prompt, options), preserving_proto_field_name=True)


def test_every_field_of_the_proto_has_an_option():
    messages = (pb.GenerateRequest, pb.SamplingParams, pb.Constraint, pb.Chat)
    fields = {name for message in messages for name in message.DESCRIPTOR.fields_by_name}
    assert fields - GenerateOptions.__annotations__.keys() == {
        *("text", "token_ids", "chat", "messages"),
        *("sampling", "constraint"),
        *("parts", "context", "keep", "resume"),  # which a Context and a Stream fill in
    }


def test_zero_is_sent_and_none_is_not():
    zeros = wire([5], temperature=0, seed=0, logprobs=0)
    assert (zeros["sampling"], zeros["logprobs"]) == ({"temperature": 0, "seed": "0"}, 0)
    assert wire([5], temperature=None, seed=None, logprobs=None) == {"token_ids": {"ids": [5]}}


def test_one_string_is_not_taken_for_a_list_of_characters(tmp_path):
    (tmp_path / "a.png").write_bytes(b"abc")
    request = generate_request("hi", {"stop": "end", "images": str(tmp_path / "a.png")})
    assert request.stop == ["end"]
    assert [part.image.data for part in request.chat.messages[0].parts] == [b"abc", b""]


def test_parts_keep_their_order_and_detail():
    message = Message("user", ["a", Image(b"x", "low"), "b"])
    assert wire([message], system="s")["chat"]["messages"] == [
        {"role": "ROLE_SYSTEM", "parts": [{"text": "s"}]},
        {
            "role": "ROLE_USER",
            "parts": [
                {"text": "a"},
                {"image": {"data": "eA==", "detail": "IMAGE_DETAIL_LOW"}},
                {"text": "b"},
            ],
        },
    ]


def test_a_whole_float_is_an_integer():
    def options(number):
        names = "max_tokens", "min_tokens", "top_k", "seed", "logprobs", "choice_index"
        lists = {"stop_token_ids": [number], "logit_bias": {number: 1}}
        return dict.fromkeys(names, number) | lists

    assert wire([4.0], **options(4.0)) == wire([4], **options(4))


def test_original_detail_is_high():
    assert Image(b"x", "original").to_proto() == Image(b"x", "high").to_proto()


def test_an_empty_constraint_reaches_the_server_to_be_judged():
    assert wire("hi", choices=[])["constraint"] == {"choices": {}}
    assert wire("hi", regex="")["constraint"] == {"regex": ""}


@pytest.mark.parametrize(
    ("prompt", "options", "named"),
    [
        ("hi", {"max_tokens": -1}, "max_tokens"),
        ("hi", {"max_tokens": 4.5}, "max_tokens"),
        ("hi", {"stop_token_ids": [4.5]}, "stop_token_ids"),
        ("hi", {"continue_final_message": True, "raw": True}, "continue_final_message needs"),
        ([5], {"chat_template_kwargs": {"a": 1}}, "chat_template_kwargs needs"),
        ("hi", {"chat_template_kwargs": {"a": object()}}, "chat_template_kwargs"),
        ("hi", {"seed": 2**64}, "seed"),
        ("hi", {"temperature": "hot" * 50_000}, "temperature"),
        ("hi", {"stop": ["\ud83d"]}, "stop"),
        ("hi", {"regex": "a", "choices": ["a"]}, "only one"),
        ("hi", {"images": [b"x"], "raw": True}, "images"),
        ("hi", {"system": "s", "raw": True}, "system"),
        ("hi", {"images": ["no-such-file.png"]}, "no-such-file.png"),
        ("hi", {"images": [Image(b"x", "huge")]}, "detail"),
        ("half \ud83d", {}, "Unicode"),
        ([-1], {}, "prompt"),
        ([{"role": "user"}], {}, "'content' is missing"),
        ([("user", "hi")], {}, "Message objects"),
        ([Message("robot", "hi")], {}, "role"),
    ],
)
def test_what_cannot_be_sent_is_refused_by_name(prompt, options, named):
    with pytest.raises(InvalidRequestError, match=named) as caught:
        generate_request(prompt, options)
    assert len(str(caught.value)) < 300


def test_a_misspelt_option_is_not_ignored():
    with pytest.raises(TypeError, match="max_token"):
        generate_request("hi", {"max_token": 3})


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"target": "http://127.0.0.1:1"}, "HOST:PORT"),
        ({"target": "127.0.0.1:99999"}, "HOST:PORT"),
        ({"target": "50051"}, "HOST:PORT"),
        ({"api_key": "secret\n"}, "API key"),
        ({"ca_cert": "no-such.pem"}, "no-such.pem"),
        ({"ca_cert": __file__}, "no PEM"),
    ],
)
def test_bad_settings_are_refused_before_connecting(settings, named):
    with pytest.raises(InvalidRequestError, match=named):
        Client(**settings)


def test_the_client_needs_nothing_else_of_kvrelay():
    code = "import sys, kvrelay.client; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    ours = {name.split(".")[1] for name in loaded if name.startswith("kvrelay.")}
    assert ours == {"client", "v1"}
    assert not {"torch", "numpy", "PIL"} & set(loaded)


def test_the_light_package_has_the_floors_of_the_generated_code():
    light, full = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT / "client", ROOT)
    )
    protobuf = Path(pb.__file__).read_text().split("Protobuf Python Version: ")[1].split()[0]
    floors = [f"grpcio>={inference_pb2_grpc.GRPC_GENERATED_VERSION}", f"protobuf>={protobuf}"]
    assert light["dependencies"] == floors
    assert set(floors) <= set(full["dependencies"])
    assert light["version"] == full["version"]
