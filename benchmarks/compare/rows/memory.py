"""Each worker's peak resident memory, against its weights, its KV pool and 550 MB.

Pool pages cost nothing until they are written, so an untouched pool would flatter the figure.
These workers get the smallest pool allowed, and more long prompts than it holds, then an image.
The peak is the kernel's, and includes loading. Weights are the bundle's files but the tokenizer.
"""

import secrets

from benchmarks.compare import arithmetic, loads, machine
from benchmarks.compare.arena import Arena
from benchmarks.compare.results import Goal, Line, Side
from benchmarks.compare.servers import KvrelayConfig
from kvrelay.core.bundle import PROMPT_FOLDER
from kvrelay.core.config import BLOCK_SIZE

_OVERHEAD = 550e6


async def memory(arena: Arena) -> list[Line]:
    bundle = arithmetic.bundle_of(arena.setup.vision)
    text = bundle.config.text
    positions = text.context + 2 * BLOCK_SIZE
    pool = positions * text.kv_bytes_per_position
    flags = (f"--kv-cache-size={pool}",)
    server = await arena.kvrelay(KvrelayConfig(arena.setup.vision, 1, 2, split=True, flags=flags))
    await arena.settle()
    content = secrets.token_hex()
    prompts = loads.texts(positions // loads.LONG_PROMPT + 1, loads.LONG_PROMPT, 8, content)
    for query in *prompts, loads.image(8, content):
        await server.ask(query)
    files = bundle.files.items()
    weights = sum(file.size for name, file in files if not name.startswith(f"{PROMPT_FOLDER}/"))
    arena.notes["allowed"] = f"{weights / 1e6:.0f} MB of weights, {pool / 1e6:.0f} MB of KV, 550 MB"
    allowed = Side("allowed", [(weights + pool + _OVERHEAD) / 1e6])
    return [
        Line(
            f"Resident memory of a {worker.role} worker",
            "MB",
            Side("peak", [machine.peak_resident_bytes(worker.pid) / 1e6]),
            allowed,
            Goal(at_most=1.0),
        )
        for worker in await server.client.status()
    ]
