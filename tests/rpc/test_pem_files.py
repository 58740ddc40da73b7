"""Certificates and keys as editors save them."""

import codecs
from dataclasses import replace

import grpc
import pytest
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from kvrelay.client.connection import Connection
from kvrelay.rpc.settings import StartupError
from kvrelay.rpc.transport import open_channel, server_credentials
from tests.support.certificates import Authority


@pytest.mark.parametrize("mutual", [True, False])
async def test_files_with_a_bom_crlf_and_blank_lines_around_connect(tmp_path, mutual):
    tls = Authority(tmp_path).issue("127.0.0.1")
    for path in tls.cert, tls.key, tls.ca:
        path.write_bytes(codecs.BOM_UTF8 + (path.read_bytes() + b"\n").replace(b"\n", b"\r\n"))
    server = grpc.aio.server()
    health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)
    credentials = server_credentials(tls if mutual else replace(tls, ca=None))
    address = f"127.0.0.1:{server.add_secure_port('127.0.0.1:0', credentials)}"
    if mutual:
        channel = open_channel(address, replace(tls, server_name="127.0.0.1"))
    else:
        roots = Connection(address, None, True, tls.ca, None).credentials()
        channel = grpc.aio.secure_channel(address, roots, [("grpc.enable_http_proxy", 0)])
    await server.start()
    try:
        async with channel:
            check = health_pb2_grpc.HealthStub(channel).Check
            reply = await check(health_pb2.HealthCheckRequest(), timeout=10)
    finally:
        await server.stop(0)
    assert reply.status == health_pb2.HealthCheckResponse.SERVING


@pytest.mark.parametrize("name", ["cert", "key", "ca"])
def test_a_file_in_utf_16_says_how_to_save_it(tmp_path, name):
    tls = Authority(tmp_path).issue()
    path = getattr(tls, name)
    path.write_text(path.read_text(), encoding="utf-16")
    with pytest.raises(StartupError, match="must be UTF-8"):
        replace(tls)
