"""Random weights in gpt-oss-20b's shape and format, on one prefill and one decode worker.

- The export is measured once, when the benchmark makes the bundle.
- Memory is read after both workers have answered the passages of `experts`, which choose nearly
  every expert. A proportional set size (PSS) divides each shared page among those that map it.
- The rates are measured as in `experts`. Each worker has two threads, and only one is busy at a
  time. The peers' GGUF keeps the experts in MXFP4 and has the rest in Q8_0.
"""

import sys
from functools import partial
from pathlib import Path

import psutil

from benchmarks.compare import bundles, work
from benchmarks.compare.arena import Arena
from benchmarks.compare.peers import gguf
from benchmarks.compare.processes import Command, output_of
from benchmarks.compare.results import Goal, Line, Side
from benchmarks.compare.rows import engines, experts, four_bits
from benchmarks.compare.servers import KvrelayConfig
from benchmarks.compare.setup import Model, Setup


async def export(arena: Arena) -> list[Line]:
    return await four_bits.export_cost(arena.setup, await _model(arena.setup), 8)


async def memory(arena: Arena) -> list[Line]:
    config = await _cluster(arena.setup)
    bundle = await bundles.bundle_of(arena.setup, config.model)
    (server,) = await arena.kvrelays(config)
    queries = partial(experts.queries, experts.prompts_for(bundle))
    await engines.our_turn(server, engines.SHORT_PROMPTS, queries, "", 0)
    workers = {
        worker.role: psutil.Process(worker.pid).memory_full_info()
        for worker in await server.client.status()
    }
    for role, used in workers.items():
        arena.notes[f"{role} worker"] = f"RSS {used.rss / 1e6:.0f} MB, PSS {used.pss / 1e6:.0f} MB"
    both = Side("PSS", [sum(used.pss for used in workers.values()) / 1e6])
    files = Side("the bundle", [sum(file.size for file in bundle.files.values()) / 1e6])
    # A second copy of the weights would give a ratio near 2.
    return [Line(f"{config.model.title}: both workers", "MB", both, files, Goal(at_most=1.2))]


async def against_peers(arena: Arena) -> list[Line]:
    config = await _cluster(arena.setup)
    file = await gguf.converted(arena.setup, config.model, "MXFP4.gguf", ["--outtype", "q8_0"])
    return await experts.on_real_text(arena, config, file, {})


async def _cluster(setup: Setup) -> KvrelayConfig:
    # A decode worker would otherwise prefill the short prompts itself.
    flags = (*experts.NO_CACHE, "--local-prefill-tokens=0")
    return KvrelayConfig(await _model(setup), threads=2, cores=2, split=True, flags=flags)


async def _model(setup: Setup) -> Model:
    """It has --model's tokenizer."""

    async def make(out: Path) -> None:
        script: Command = [sys.executable, "-m", "benchmarks.compare.random_gpt_oss"]
        flags: Command = [setup.text.name, out, "--layers", setup.gpt_oss_layers]
        await output_of([*script, *flags], setup, "random")

    name = f"gpt-oss-20b-shape-{setup.gpt_oss_layers}-layers"
    return Model(str(await work.made(setup.work.resolve() / name, make)))
