"""Starts a cluster, asks it about a picture, shows who did what, and shuts it down.

Usage: python examples/demo.py [IMAGE]
"""

import io
import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import PIL.Image
import PIL.ImageDraw

from kvrelay.client import Client, ClientError, Image, Stats, Worker

QUESTION = "Describe this picture in one sentence."


def main() -> None:
    if len(sys.argv) > 1:
        picture, caption = Image.open(sys.argv[1]), sys.argv[1]
    else:
        picture, caption = draw_house(), "a drawing of a house, a tree and the sun"
    print("Starting a gateway, a prefill worker and a decode worker.", file=sys.stderr)
    with cluster() as address, Client(address) as client:
        print(f"\nModel:    {client.model_info().model}")
        print(f"Picture:  {caption}\nQuestion: {QUESTION}\nAnswer:  ", end="", flush=True)
        with client.stream(QUESTION, images=[picture], temperature=0, max_tokens=96) as stream:
            for delta in stream:
                print(delta.text, end="", flush=True)
        print("..." if stream.answer.finish_reason == "length" else "")
        report(stream.answer.stats, client.status())


def draw_house() -> Image:
    canvas = PIL.Image.new("RGB", (512, 512), "skyblue")
    draw = PIL.ImageDraw.Draw(canvas)
    draw.rectangle((0, 380, 512, 512), "forestgreen")
    draw.ellipse((400, 30, 480, 110), "yellow")
    draw.rectangle((70, 250, 290, 420), "firebrick")
    draw.polygon([(45, 250), (180, 130), (315, 250)], "saddlebrown")
    draw.rectangle((155, 330, 205, 420), "black")
    for left in (92, 223):
        draw.rectangle((left, 275, left + 45, 320), "white", "black", 3)
    draw.rectangle((395, 310, 420, 420), "saddlebrown")
    draw.ellipse((345, 200, 470, 330), "darkgreen")
    file = io.BytesIO()
    canvas.save(file, "PNG")
    return Image(file.getvalue())


@contextmanager
def cluster() -> Iterator[str]:
    """Yields the gateway's address. A supervised server drains and stops when its input closes."""
    command = [sys.executable, "-m", "kvrelay.cli", "serve", "--port", "0", "--http-port", "0"]
    command += ["--supervised", "--log-level", "warning"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        assert server.stdin and server.stdout
        try:
            if not (ready := server.stdout.readline()):
                sys.exit("The cluster did not start; the cause is above.")
            yield json.loads(ready)["address"]
        finally:
            server.stdin.close()
            server.wait()


def report(stats: Stats, workers: list[Worker]) -> None:
    names = {worker.name: f"{worker.name} (pid {worker.pid})" for worker in workers}
    print(
        f"\n1. {names[stats.prefill_worker]} computed the picture and the question: "
        f"{stats.prompt_tokens} positions in {stats.prefill_ms:.0f} ms.\n"
        f"2. It relayed {stats.kv_bytes:,} bytes of KV as it went, and the handoff ended "
        f"{stats.handoff_ms:.0f} ms after the last position.\n"
        f"3. {names[stats.decode_worker]} went on from position {stats.start_pos}: "
        f"{stats.generated_tokens} tokens in {stats.decode_ms:.0f} ms.\n"
        f"The first token came after {stats.first_token_ms:.0f} ms, "
        f"and the last after {stats.total_ms:.0f} ms."
    )


if __name__ == "__main__":
    try:
        main()
    except ClientError as error:
        sys.exit(f"demo: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
