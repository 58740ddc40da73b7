"""Packs the .proto files beside their stubs, and the licence beside the client."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class IncludeProtos(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # A plain force-include would fail in an unpacked sdist, which has these in place already.
        if (Path(self.root) / "PKG-INFO").exists():
            return
        repository = Path(self.root).parent
        included = build_data["force_include"]
        included[str(repository / "LICENSE")] = "kvrelay/client/LICENSE"
        for proto in (repository / "protos/kvrelay/v1").glob("*.proto"):
            included[str(proto)] = f"kvrelay/v1/{proto.name}"
