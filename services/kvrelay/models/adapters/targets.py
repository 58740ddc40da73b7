"""Which of its base's layers an adapter may change, as a bundle records them. Loads no torch."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from safetensors import SafetensorError, safe_open

from kvrelay.core.adapters import MAX_RANK
from kvrelay.core.bundle import REWRITES, BackendName, Bundle, Kernels
from kvrelay.core.config_limits import MAX_WIDTH
from kvrelay.core.errors import ModelError
from kvrelay.core.stored_values import require, require_within
from kvrelay.models.checkpoints.adapter_changes import AdapterChanges, Change
from kvrelay.models.checkpoints.names import EMBEDDINGS, HEAD, plain_name

INDEX = "index"  # the key of the `Targets` in the metadata of a bundle's REWRITES file
_MOST_SOURCES = 16
_MOST_OUTPUTS = 1 << 22


@dataclass(frozen=True)
class Targets:
    """Tensors go by their `plain_name` in the base's checkpoint.

    `shapes` has the [outputs, inputs] of each that an adapter can change. The bundle also computes
    with those in `fixed`, and leaves out those in `unused`. `pieces` says for each linear layer of
    each piece what it was made from, and how: see `rewrites.py`.
    """

    shapes: dict[str, list[int]]
    fixed: list[str]
    unused: list[str]
    pieces: dict[str, dict[str, dict[str, Any]]]

    @classmethod
    def read(cls, bundle: Bundle) -> "Targets":
        from pydantic import TypeAdapter  # late, so that --help does not wait for it

        require_adaptable(bundle)
        bundle.verify(REWRITES)
        blaming = bundle.blaming(REWRITES, SafetensorError)
        with blaming, bundle.reading(REWRITES) as path, safe_open(path, "np") as file:
            targets = TypeAdapter(cls).validate_json(file.metadata()[INDEX], strict=True)
            targets._check_sizes()
        return targets

    def _check_sizes(self) -> None:
        """A term has the ranks of all its sources, and the kernel sums them on its stack."""
        for outputs, inputs in self.shapes.values():
            require_within("a layer's outputs", outputs, 1, _MOST_OUTPUTS)
            require_within("a layer's inputs", inputs, 1, MAX_WIDTH)
        for entry in (each for piece in self.pieces.values() for each in piece.values()):
            require_within(
                "the number of a layer's sources", len(entry["sources"]), 0, _MOST_SOURCES
            )
            require(self.shapes.keys() >= set(entry["sources"]), "a layer has an unknown source")
            for side in "inputs", "outputs":
                require_within("a Hadamard transform's size", entry[side]["hadamard"], 0, 1024)

    def match(self, adapter: AdapterChanges, is_zero: Callable[[str], bool]) -> dict[str, Change]:
        """The adapter's changes by the tensor that each is to. Refuses what cannot run beside it.

        `is_zero` is asked about a tensor of the adapter. A layer that training never reached, such
        as a vision tower's under text alone, keeps the zeros that it began with.
        """
        matched: dict[str, Change] = {}
        fixed, unused = {*self.fixed, EMBEDDINGS, HEAD}, set(self.unused)
        for trained_as, change in adapter.changes.items():
            if (name := plain_name(trained_as)) in unused:
                continue
            _require_plain_lora(adapter, change)
            assert change.down and change.up
            if name in self.shapes and name not in matched:
                _require_fit(adapter, change.down, change.up, self.shapes[name])
                matched[name] = change
            elif name not in fixed:
                raise adapter.refusal(change.down, f"for a layer that the base lacks; {_OTHER}")
            elif not is_zero(change.up):
                cause = "which is not for a linear layer of the decoder's text layers"
                raise _only_merged(adapter, change.down, cause)
        return matched


_OTHER = "it is an adapter of another model, so serve it beside the one that it was trained on"


def require_adaptable(bundle: Bundle) -> None:
    if bundle.config.encoder:
        raise ModelError(
            f"{bundle.name} embeds or reranks, and only a model that generates text takes "
            "adapters beside it; to merge the adapter instead, give it as the model"
        )
    if not takes_adapters(bundle.backend, bundle.kernels):
        what = "--kernels xnnpack" if bundle.kernels is Kernels.XNNPACK else "the exported backend"
        raise ModelError(
            f"adapters cannot run beside their base with {what}; use the default backend and "
            "kernels, or to merge the adapter instead, give it as the model"
        )
    if REWRITES not in bundle.files:
        raise ModelError(
            f"the bundle {bundle.path} is from an earlier release, and lacks what adapters need; "
            f"write it again with: {bundle.export_command}"
        )


def takes_adapters(backend: BackendName, kernels: Kernels | None) -> bool:
    """A traced or lowered program has no place for a term that only some rows get."""
    return backend != BackendName.EXPORTED and kernels != Kernels.XNNPACK


def _require_plain_lora(adapter: AdapterChanges, change: Change) -> None:
    for stored, cause in (
        (change.magnitude, "which is DoRA's (use_dora)"),
        (change.copy, "which was trained whole (modules_to_save)"),
        (change.token_rows, "which holds trained tokens (trainable_token_indices)"),
        (change.added_bias, "which is a bias (lora_bias)"),
        (change.original, "which takes the place of the base's own, as a bias or embeddings do"),
    ):
        if stored:
            raise _only_merged(adapter, stored, cause)


def _require_fit(adapter: AdapterChanges, down: str, up: str, shape: list[int]) -> None:
    (outputs, inputs), rank = shape, adapter.shapes[down][0]
    for stored, expected in ((down, (rank, inputs)), (up, (outputs, rank))):
        if (actual := adapter.shapes[stored]) != expected:
            cause = f"whose shape {actual} does not fit the base's {(outputs, inputs)}"
            raise adapter.refusal(stored, f"{cause}; {_OTHER}")
    if rank > MAX_RANK:
        raise _only_merged(adapter, down, f"whose rank is {rank}, and the limit is {MAX_RANK}")


def _only_merged(adapter: AdapterChanges, stored: str, cause: str) -> ModelError:
    folder = shlex.quote(str(adapter.file.parent))
    remedy = f"to merge it instead, give it as the model: kvrelay serve {folder}"
    return adapter.refusal(stored, f"{cause}, so it cannot run beside its base; {remedy}")
