"""The first token for a photo of one tile: colocated kvrelay against OpenVINO, on two threads.

- Both sides get the same 512x512 JPEG and question, and each round has a new picture. Their prompts
  must be equally long.
- Both times include decoding and preprocessing the picture. kvrelay's is its HTTP client's, and
  OpenVINO's is taken inside its process.
- OpenVINO runs through optimum-intel, since GenAI does not load SmolVLM. It runs at the setting
  that gave the lowest time in a trial of a few pictures each.
- llama-server is left out, because it always encodes an overview besides at least one tile.
"""

import secrets

from benchmarks.compare import loads
from benchmarks.compare.arena import Arena, Figures
from benchmarks.compare.peers import openvino
from benchmarks.compare.results import Goal, Line, Side
from benchmarks.compare.servers import KvrelayConfig
from benchmarks.compare.setup import BenchmarkError, progress
from kvrelay.bench.workloads import Query

_ONE_TILE = (512, 512)
_TRIAL_PICTURES = 4


async def against_openvino(arena: Arena) -> list[Line]:
    model = arena.setup.vision
    peer = await arena.for_this_row(openvino.open_for_photos(arena.setup, model))
    (server,) = await arena.kvrelays(KvrelayConfig(model, threads=2, cores=2))
    setting = arena.notes["OpenVINO"] = await _best_setting(arena, peer)

    async def ours(content: str, run: int = 0) -> Figures:
        timing = await server.ask(_query(content))
        return {"ms": timing.first_token * 1000, "prompt tokens": timing.prompt_tokens or 0}

    async def theirs(content: str, run: int = 0) -> Figures:
        seconds, tokens = await peer(setting, _query(content))
        return {"ms": seconds * 1000, "prompt tokens": tokens}

    turns = {"kvrelay": ours, "OpenVINO": theirs}
    for turn in turns.values():  # each side prepares its tower on its first picture
        await turn(secrets.token_hex())
    rounds = await arena.in_turn(turns)
    lengths = {name: {run["prompt tokens"] for run in runs} for name, runs in rounds.items()}
    if len(set.union(*lengths.values())) > 1:
        raise BenchmarkError(f"the prompts differ in length: {lengths}")
    (arena.notes["prompt tokens"],) = lengths["kvrelay"]
    kvrelay, other = (Side(name, [run["ms"] for run in runs]) for name, runs in rounds.items())
    title = f"{model.title}, int8: first token for a photo of one tile"
    return [Line(title, "ms", kvrelay, other, Goal(at_least=1.5, sooner=True), (other,))]


def _query(content: str) -> Query:
    return loads.image(1, content, _ONE_TILE)


async def _best_setting(arena: Arena, peer: openvino.FirstToken) -> str:
    if not arena.setup.tune:
        return openvino.PHOTO_SETTINGS[0]
    await arena.settle()
    tried: dict[str, float] = arena.notes.setdefault("OpenVINO trials, lowest wins", {})
    for setting in openvino.PHOTO_SETTINGS:
        answers = [await peer(setting, _query(secrets.token_hex())) for _ in range(_TRIAL_PICTURES)]
        tried[setting] = min(seconds for seconds, _ in answers) * 1000
        progress(f"  trial of OpenVINO {setting}: {tried[setting]:.4g} ms")
    return min(tried, key=tried.__getitem__)
