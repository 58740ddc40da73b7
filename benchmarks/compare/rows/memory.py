"""Each worker's peak resident memory, against its weights, its KV pool and 550 MB.

Pool pages cost nothing until they are written, so an untouched pool would flatter the figure.
These workers get a small pool, and more prompts than it holds. The vision model's holds its whole
context, and it also gets an image. The peak is the kernel's, and includes loading. Weights are the
bundle's files but the tokenizer. Speculation is on, as it is by default.
"""

import secrets

from benchmarks.compare import bundles, loads, machine
from benchmarks.compare.arena import Arena
from benchmarks.compare.results import Goal, Line, Side
from benchmarks.compare.servers import KvrelayConfig
from benchmarks.compare.setup import Bits, Model
from kvrelay.core.bundle import PROMPT_FOLDER
from kvrelay.core.cache_layout import BLOCK_SIZE
from kvrelay.engine.capacity import whole_layout

_OVERHEAD = 550e6


async def vision_model(arena: Arena) -> list[Line]:
    model = arena.setup.vision
    context = (await bundles.bundle_of(arena.setup, model)).config.text.context
    return await _memory(arena, model, 8, context + 2 * BLOCK_SIZE, loads.LONG_PROMPT)


async def large_model(arena: Arena, bits: Bits) -> list[Line]:
    return await _memory(arena, arena.setup.large, bits, positions=960, prompt=512)


async def _memory(
    arena: Arena, model: Model, bits: Bits, positions: int, prompt: int
) -> list[Line]:
    bundle = await bundles.bundle_of(arena.setup, model, bits)
    pool = positions * whole_layout(bundle).position_bytes
    flags = (f"--kv-cache-size={pool}",)
    config = KvrelayConfig(model, 1, 2, split=True, flags=flags, bits=bits, speculate=True)
    (server,) = await arena.kvrelays(config)
    content = secrets.token_hex()
    for query in loads.texts(positions // prompt + 1, prompt, 8, content):
        await server.client.generate(query.prompt, raw=True, max_tokens=8, ignore_eos=True)
    if model.sees:
        await server.ask(loads.image(1, content))
    files = bundle.files.items()
    weights = sum(file.size for name, file in files if not name.startswith(f"{PROMPT_FOLDER}/"))
    arena.notes["allowed"] = f"{weights / 1e6:.0f} MB of weights, {pool / 1e6:.0f} MB of KV, 550 MB"
    allowed = Side("allowed", [(weights + pool + _OVERHEAD) / 1e6])
    return [
        Line(
            f"{model.title}, int{bits}: resident memory of a {worker.role} worker",
            "MB",
            Side("peak", [machine.peak_resident_bytes(worker.pid) / 1e6]),
            allowed,
            Goal(at_most=1.0),
        )
        for worker in await server.client.status()
    ]
