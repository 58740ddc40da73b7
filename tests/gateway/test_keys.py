import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvrelay.client import AsyncClient, AuthenticationError
from kvrelay.core.errors import KvrelayError
from kvrelay.gateway.keys import ApiKeys


def test_keys_come_from_a_file_with_a_bom_and_crlf_and_from_a_list(tmp_path):
    (tmp_path / "keys").write_bytes(b"\xef\xbb\xbfone\r\n\r\n two \r\n")
    keys = ApiKeys.load(tmp_path / "keys", "three, four")

    assert all(keys.holder(f"Bearer {key}") == key for key in ("one", "two", "three", "four"))
    assert keys.holder("bearer one") == "one"
    for header in None, "", "one", "Bearer", "Bearer ", "Bearer on", "Basic one", "Bearer \ud800":
        assert keys.holder(header) is None


def test_a_source_with_no_usable_key_does_not_leave_the_gateway_open(tmp_path):
    (tmp_path / "empty").write_text("\n")
    for file, listed in (
        (tmp_path / "empty", None),
        (tmp_path / "no", None),
        (None, ""),
        (None, "é"),
    ):
        with pytest.raises(KvrelayError):
            ApiKeys.load(file, listed)


def test_a_comment_is_not_a_key(tmp_path):
    (tmp_path / "keys").write_text("# staging\none\n  #two\nth#ree\n", encoding="utf-8-sig")
    keys = ApiKeys.load(tmp_path / "keys", None)
    offered = ["# staging", "staging", "one", "#two", "two", "th#ree", "th"]
    assert [key for key in offered if keys.holder(f"Bearer {key}")] == ["one", "th#ree"]


def test_a_file_of_comments_does_not_leave_the_gateway_open(tmp_path):
    (tmp_path / "keys").write_text("# staging\n#one\n")
    with pytest.raises(KvrelayError, match="holds no key"):
        ApiKeys.load(tmp_path / "keys", None)


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("hunter2 # staging", "has a space"),
        ("Bearer hunter2", "has a space"),
        ("alice\thunter2", "has a space"),
        ("alice\u00a0hunter2", "has a space"),
        ("“hunter2”", "is not printable ASCII"),
    ],
)
def test_a_bad_key_is_refused_by_its_place_and_never_shown(tmp_path, key, cause):
    file = tmp_path / "keys"
    file.write_bytes(f"# keys\r\n\r\none\r\n{key}\r\n".encode())
    for sources, place in ((file, None), "line 4"), ((None, f"one,{key}"), "entry 2"):
        with pytest.raises(KvrelayError, match=f"{place} of .* {cause}") as caught:
            ApiKeys.load(*sources)
        assert "hunter2" not in str(caught.value)


def test_a_key_file_in_another_encoding_says_how_to_save_it(tmp_path):
    (tmp_path / "keys").write_text("one\r\n", encoding="utf-16")
    with pytest.raises(KvrelayError, match="save it as UTF-8"):
        ApiKeys.load(tmp_path / "keys", None)


async def test_every_call_but_health_needs_a_key(bench):
    await bench.start(plan={"keys": ApiKeys(["secret"])})
    address = bench.server.address

    for key in None, "wrong":
        async with AsyncClient(address, api_key=key) as stranger:
            for call in stranger.generate, stranger.tokenize:
                with pytest.raises(AuthenticationError):
                    await call("Hello")
            for call in stranger.status, stranger.model_info:
                with pytest.raises(AuthenticationError):
                    await call()
    assert not bench.decode[0].requests

    async with AsyncClient(address, api_key="secret") as known:
        assert len((await known.generate("Hello", max_tokens=3)).token_ids) == 3
    async with grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        reply = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert reply.status == health_pb2.HealthCheckResponse.SERVING
