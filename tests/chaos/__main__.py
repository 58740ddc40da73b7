"""Check that answers do not change while workers are killed, frozen, drained and restarted."""

import argparse
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from kvrelay.core.bundle import Bundle
from kvrelay.export.resolving import resolve_bundle
from tests.chaos.experiment import run_chaos
from tests.support.cluster import KVRELAY


def main():
    options = _parse_arguments()
    minutes = options.minutes or (240 if options.model else 20)
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(f"FAILED: not done in {minutes} minutes"))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))
    signal.alarm(minutes * 60)
    began = time.monotonic()

    def say(text):
        print(f"{time.monotonic() - began:5.0f} s  {text}", file=sys.stderr)

    folder = Path(tempfile.mkdtemp(prefix="kvrelay-chaos-"))
    say(f"the logs are in {folder}, and stay there if the run fails")
    bundle = resolve_bundle(options.model, None) if options.model else _tiny_bundle(folder)
    report = run_chaos(bundle, folder, options.requests, options.seed, say)
    say("done")
    print(report)
    goals = {"migrations": options.requests // 10, "handoffs": options.requests // 50}
    if problems := report.problems(**goals):
        sys.exit("\n".join(f"FAILED: {problem}" for problem in problems))
    shutil.rmtree(folder)


def _parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("model", nargs="?", help="a model or a bundle; by default a tiny SmolVLM")
    parser.add_argument(
        "--requests",
        type=_positive,
        default=500,
        help="500 by default. Each 50 need five mid-answer migrations and an interrupted handoff",
    )
    parser.add_argument("--seed", type=_positive, default=1, help="chooses the requests")
    parser.add_argument("--minutes", type=_positive, help="the limit: 20, or 240 with a model")
    return parser.parse_args()


def _positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _tiny_bundle(folder):
    from tests.support.tiny_models import write_tiny_model

    model = write_tiny_model("smolvlm", folder / "model")
    subprocess.run([*KVRELAY, "export", model, "--out", folder / "bundle"], check=True)
    return Bundle.open(folder / "bundle")


if __name__ == "__main__":
    main()
