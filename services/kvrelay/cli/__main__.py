"""Lets `python -m kvrelay.cli` stand in for the `kvrelay` script."""

from kvrelay.cli.main import main

main()
