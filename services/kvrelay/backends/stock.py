"""A whole model from ExecuTorch's export_llama, as a .pte or a .pt2. It keeps its KV to itself."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kvrelay.backends import executorch_runtime
from kvrelay.core.errors import ComputeError, ModelError


@dataclass(frozen=True)
class StockProgram:
    """`forward` takes [1, tokens] ids, at most `max_tokens`, and their position if it has a cache.

    A program without `dynamic_shape` takes exactly `max_tokens`. `metadata` holds the values of a
    .pte's methods that take no arguments.
    """

    forward: Callable[..., Tensor]
    has_cache: bool
    dynamic_shape: bool
    max_tokens: int
    cache_positions: int
    vocab_size: int
    metadata: dict[str, Any] = field(default_factory=dict)

    @property
    def context(self) -> int:
        return self.cache_positions if self.has_cache else self.max_tokens + 1

    @torch.no_grad()
    def logits(self, token_ids: Sequence[int], start: int) -> Tensor:
        """The last token's logits, as [1, vocabulary]. The caller keeps ids and sizes in range."""
        padding = [] if self.dynamic_shape else [0] * (self.max_tokens - len(token_ids))
        position = [torch.tensor([start])] if self.has_cache else []
        try:
            logits = self.forward(torch.tensor([[*token_ids, *padding]]), *position)
        except RuntimeError as error:
            raise ComputeError(f"the program failed: {_cause(error)}") from error
        return (logits[:, len(token_ids) - 1] if logits.dim() == 3 else logits).float()


def load_stock_program(path: Path, threads: int) -> StockProgram:
    executorch_runtime.register_llm_operators()
    load = _load_pte if path.suffix.lower() == ".pte" else _load_pt2
    try:
        return load(path, threads)
    except ModelError:
        raise
    except Exception as error:  # the two loaders raise most kinds, by where the damage is
        raise ModelError(f"cannot load {path}: {_cause(error)}") from error


def _load_pte(path: Path, threads: int) -> StockProgram:
    torch.set_num_threads(1)
    executorch_runtime.start_threads(threads)
    module = executorch_runtime.load(path)
    metadata = executorch_runtime.constants(module)
    inputs, output = executorch_runtime.forward_shapes(module)
    if "get_max_seq_len" not in metadata:
        raise _not_stock(path, "it has no get_max_seq_len method")
    dynamic = bool(metadata.get("enable_dynamic_shape"))
    _check_shapes(path, inputs, output, dynamic)
    return StockProgram(
        lambda *tensors: module.forward(tensors)[0],
        has_cache=len(inputs) == 2,
        dynamic_shape=dynamic,
        max_tokens=inputs[0][1],  # can be one less than get_max_seq_len
        cache_positions=metadata.get("get_max_context_len", metadata["get_max_seq_len"]),
        vocab_size=output[-1],
        metadata=metadata,
    )


def _load_pt2(path: Path, threads: int) -> StockProgram:
    """A .pt2 has no metadata, so everything is read from the shapes in its graph."""
    torch.set_num_threads(threads)
    with _without_logs():
        program = torch.export.load(path)
    signature = program.graph_signature
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}

    def largest(name: Any) -> list[int]:
        bounds = program.range_constraints
        return [
            n if isinstance(n, int) else int(bounds[n.node.expr].upper) for n in values[name].shape
        ]

    inputs = [largest(name) for name in signature.user_inputs]
    output = largest(signature.user_outputs[0])
    dynamic = not all(isinstance(n, int) for n in values[signature.user_inputs[0]].shape)
    _check_shapes(path, inputs, output, dynamic)
    # Heads and positions change places between the plain cache and the one for the custom operator.
    caches = [max(t.shape[1:3]) for n, t in program.state_dict.items() if n.endswith("k_cache")]
    if len(inputs) == 2 and not caches:
        raise _not_stock(path, "it takes a position but has no k_cache")
    module = program.module()
    return StockProgram(
        lambda tokens, *position: module(tokens, *({"input_pos": at} for at in position)),
        has_cache=len(inputs) == 2,
        dynamic_shape=dynamic,
        max_tokens=inputs[0][1],
        cache_positions=max(caches, default=0),
        vocab_size=output[-1],
    )


def _check_shapes(path: Path, inputs: list[list[int]], output: list[int], dynamic: bool) -> None:
    if not inputs or inputs[0][:-1] != [1] or inputs[1:] not in ([], [[1]]):
        raise _not_stock(path, "it is neither forward(tokens) nor forward(tokens, input_pos)")
    if not dynamic and inputs[0][1] > 1 and len(output) < 3:
        raise ModelError(
            f"{path} takes exactly {inputs[0][1]} tokens and gives only the last one's logits; "
            "export it again with -kv, with --generate_full_logits or with dynamic shapes"
        )


def _not_stock(path: Path, cause: str) -> ModelError:
    return ModelError(f"{path} is not a language model from ExecuTorch's export_llama: {cause}")


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:200] or type(error).__name__


@contextmanager
def _without_logs() -> Iterator[None]:
    """On a damaged file torch logs a traceback before it raises."""
    logger = logging.getLogger("torch.export")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled
