"""`kvrelay serve`, by default with one prefill and one decode worker, for the length of a block."""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def served(model: str, threads: int, *flags: str) -> Iterator[dict[str, Any]]:
    """Yields its `address` and `http_port`. `threads` is for each worker.

    Speculation is off, so that a rate does not depend on what the model happens to write.
    """
    command = [sys.executable, "-m", "kvrelay.cli", "serve", model, f"--threads={threads}"]
    command += ["--port=0", "--http-port=0", "--supervised", "--log-level=warning"]
    command += ["--drain-seconds=0", "--speculate=off", *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            yield json.loads(process.stdout.readline() or sys.exit("kvrelay did not start"))
        finally:
            process.terminate()
