"""Times a bystander alone, beside each costly input, and alone again.

    python -m benchmarks.bystander [MODEL] [--inputs jpeg calls] [--seconds 30]

Each input gets a fresh cluster of one prefill and one decode worker, with a thread each. The
bystander is timed until the input's requests have ended, or for --seconds. Both callers run
on the same cores as the cluster.
"""

import argparse
import asyncio
import multiprocessing
from collections import Counter

from benchmarks.bystander.hogs import HOGS, Ports, run_hog
from benchmarks.bystander.watching import Times, watch
from benchmarks.serving import served
from kvrelay.core.bundle import DEFAULT_MODEL

_ALONE_SECONDS = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--inputs", nargs="+", choices=HOGS, default=list(HOGS))
    parser.add_argument("--seconds", type=float, default=30)
    arguments = parser.parse_args()
    print("| Beside | Short request | Slowest | Token gap | Longest | The input's requests |")
    print("|---|---|---|---|---|---|")
    for name in arguments.inputs:
        with served(arguments.model, threads=1) as facts:
            ports = Ports(int(facts["address"].rpartition(":")[2]), facts["http_port"])
            print(asyncio.run(_measure(name, ports, arguments.seconds)), flush=True)


async def _measure(name: str, ports: Ports, seconds: float) -> str:
    ours, theirs = multiprocessing.Pipe()
    spawn = multiprocessing.get_context("spawn")
    hog = spawn.Process(target=run_hog, args=(name, ports, seconds, theirs), daemon=True)
    hog.start()
    theirs.close()
    await asyncio.to_thread(ours.recv)  # its input is built
    await watch(ports, asyncio.sleep(1))
    before = await watch(ports, asyncio.sleep(_ALONE_SECONDS))
    outcomes: Counter[str] = Counter()

    async def send_input() -> None:
        ours.send("go")
        outcomes.update(await asyncio.to_thread(ours.recv))

    beside = await watch(ports, send_input())
    await asyncio.to_thread(hog.join)
    after = await watch(ports, asyncio.sleep(_ALONE_SECONDS))
    # The quicker of the two, so that neither a slow spell nor leftover work flatters the ratio.
    return _row(HOGS[name][0], Times(*map(min, before, after)), beside, outcomes)


def _row(title: str, alone: Times, beside: Times, outcomes: Counter[str]) -> str:
    cells = [
        title,
        f"{beside.short / alone.short:.1f}x of {alone.short * 1000:.0f} ms",
        f"{beside.slowest_short / alone.short:.1f}x",
        f"{beside.gap / alone.gap:.1f}x of {alone.gap * 1000:.0f} ms",
        f"{beside.longest_gap * 1000:.0f} ms",
        ", ".join(f"{count} {outcome}" for outcome, count in sorted(outcomes.items())),
    ]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    main()
