"""Exports a model, and sets the time and disk that export foresaw beside what it really took.

The peak memory is the process's resident set, which counts the pages of any file that it maps.
"""

import argparse
import os
import resource
import tempfile
import time
from pathlib import Path

from kvrelay.hub.options import ExportOptions, Quantization


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face id that is downloaded already, or a folder")
    parser.add_argument("--quantization", type=Quantization)
    arguments = parser.parse_args()
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as the command does, before torch loads
    from kvrelay.export.estimate import Estimate
    from kvrelay.export.exporter import export_bundle

    said: list[Estimate] = []
    options, began = ExportOptions(quantization=arguments.quantization), time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        bundle = export_bundle(arguments.model, Path(scratch, "out"), options, announce=said.append)
        seconds = time.monotonic() - began
    size = sum(record.size for record in bundle.files.values())
    print(f"time: foreseen {said[0].seconds:.0f} s, real {seconds:.0f} s")
    print(f"disk: foreseen {said[0].bundle_bytes / 1e6:.0f} MB, real {size / 1e6:.0f} MB")
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB")


if __name__ == "__main__":
    main()
