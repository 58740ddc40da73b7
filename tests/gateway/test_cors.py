"""What a browser asks before it lets a page call the HTTP API."""

import httpx
import pytest

from kvrelay.cli.options.gateway import GatewayOptions
from kvrelay.client import AuthenticationError
from kvrelay.gateway.keys import ApiKeys
from kvrelay.rpc.settings import StartupError

PAGE = "https://app.example"
ALLOWED = "access-control-allow-origin"


async def send(bench, method, origin, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    async with httpx.AsyncClient(trust_env=False, verify=False, timeout=120) as http:
        url = f"http://127.0.0.1:{bench.http_port}/v1/completions"
        return await http.request(
            method, url, headers={"origin": origin, **headers}, json={"prompt": "a"}
        )


async def preflight(bench, origin):
    asked = {"access_control_request_headers": "authorization,x-stainless-os"}
    return await send(bench, "OPTIONS", origin, access_control_request_method="POST", **asked)


async def test_no_origin_is_allowed_by_default(bench):
    await bench.start(plan={"http_port": 0})
    response = await preflight(bench, PAGE)
    assert ALLOWED not in response.headers and "--cors-origin" in response.text
    assert bench.metric("refusals_total", cause="forbidden") == 1


async def test_a_listed_origin_needs_no_key_to_ask_and_can_read_an_error(bench):
    await bench.start(plan={"http_port": 0, "keys": ApiKeys(["key"])}, cors_origins=(PAGE,))
    response = await preflight(bench, PAGE)
    assert (response.status_code, response.headers[ALLOWED]) == (200, PAGE)
    assert "authorization" in response.headers["access-control-allow-headers"]
    for key, status in ("key", 200), ("wrong", 401):
        response = await send(bench, "POST", PAGE, authorization=f"Bearer {key}")
        assert (response.status_code, response.headers[ALLOWED]) == (status, PAGE)
    assert ALLOWED not in (await preflight(bench, "https://other.example")).headers

    with pytest.raises(AuthenticationError):
        await bench.client.generate("Hi")
    assert bench.metric("refusals_total", cause="no_key") == 2


def test_origins_are_spelled_as_browsers_send_them():
    given = ["https://App.example:443/", "http://localhost:3000, http://[::1]:80", "*"]
    origins = GatewayOptions(cors_origin=given).settings(30).cors_origins
    assert origins == (PAGE, "http://localhost:3000", "http://[::1]", "*")


@pytest.mark.parametrize("origin", ["app.example", f"{PAGE}/chat", "https://*.example"])
def test_what_no_browser_would_send_is_refused(origin):
    with pytest.raises(StartupError, match="SCHEME://HOST"):
        GatewayOptions(cors_origin=[origin]).settings(30)
