"""A checkpoint with a LoRA adapter (Hu et al. 2021) merged in as its rows are read."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from kvrelay.core.errors import ModelError
from kvrelay.models.checkpoints.adapter_changes import AdapterChanges, Change
from kvrelay.models.checkpoints.adapter_config import AdapterConfig
from kvrelay.models.checkpoints.checkpoint import ALL_ROWS, Checkpoint, FolderCheckpoint
from kvrelay.models.checkpoints.names import EMBEDDINGS, HEAD, plain_name
from kvrelay.models.pieces import LazyMatrix

_NAME_THE_BASE = "name the model that it was trained on with --base"


class Adapter(AdapterChanges):
    def __init__(self, config: AdapterConfig, weights: Path) -> None:
        self.tensors = FolderCheckpoint(weights, tied=False)
        shapes = {name: self.tensors.shape(name) for name in self.tensors.names()}
        super().__init__(config, weights, shapes)


class AdaptedCheckpoint(Checkpoint):
    """Computes what the base does with the adapter attached, as in training.

    That is not always what PEFT's own merge gives: an adapter on one of two tied matrices leaves
    the other alone, so here they are tied no longer.
    """

    def __init__(self, base: Checkpoint, adapter: Adapter) -> None:
        self.files = [*base.files, *adapter.tensors.files, adapter.config.path]
        self.tied, self.read_options = base.tied, base.read_options
        self._base, self._adapter, self._tensors = base, adapter, adapter.tensors
        self._sources = {name: name for name in base.names()}
        self._by_plain_name: dict[str, list[str]] = defaultdict(list)
        for name in base.names():
            self._by_plain_name[plain_name(name)].append(name)
        if base.tied and any(plain_name(name) in (EMBEDDINGS, HEAD) for name in adapter.changes):
            self._name_both_tied_matrices()
        self._changes = {self._find(name): change for name, change in adapter.changes.items()}
        if base.tied and not self.tied:
            self._share_what_stays_tied()
        self._column_norms: dict[str, Tensor] = {}
        for name, change in self._changes.items():
            self._check_shapes(name, change)

    def names(self) -> Collection[str]:
        return self._sources

    def shape(self, name: str) -> tuple[int, ...]:
        checkpoint, stored = self._start(name)
        return checkpoint.shape(stored)

    def is_mxfp4(self, name: str) -> bool:
        return name not in self._changes and self._base.is_mxfp4(self._sources.get(name, name))

    def read(self, name: str, rows: slice = ALL_ROWS) -> Tensor:
        if (change := self._changes.get(name)) is None:
            return self._base.read(self._sources[name], rows)
        merged = self._summed(name, rows)
        if change.magnitude:
            merged = merged * self._dora_factor(name, change.magnitude, merged, rows)
        if change.token_rows:
            merged = self._with_trained_tokens(name, change.token_rows, merged, rows)
        return merged

    def vocab_size(self, of_base: int) -> int:
        """The base's vocabulary size, unless the adapter was trained with resized embeddings."""
        outer = [*self._by_plain_name[EMBEDDINGS], *self._by_plain_name[HEAD]]
        resized = [name for name in outer if self.shape(name) != self._base_shape(name)]
        if resized and resized != outer:
            raise ModelError(
                f"the adapter resizes {resized[0]} to {self.shape(resized[0])[0]} tokens, but "
                "lacks the other of embed_tokens and lm_head; train it with both in "
                "modules_to_save, or give it a base that was saved after resizing"
            )
        return min(self.shape(name)[0] for name in resized) if resized else of_base

    def _name_both_tied_matrices(self) -> None:
        embeddings, heads = self._by_plain_name[EMBEDDINGS], self._by_plain_name[HEAD]
        if embeddings and not heads:
            heads.append(HEAD)
            self._sources[HEAD] = embeddings[0]
        elif heads and not embeddings:
            embeddings.append(self._find("norm.weight").removesuffix("norm.weight") + EMBEDDINGS)
            self._sources[embeddings[0]] = heads[0]
        self.tied = False

    def _share_what_stays_tied(self) -> None:
        """PEFT may save only once a change that holds for the embeddings and the head alike."""
        names = self._find(EMBEDDINGS), self._find(HEAD)
        samples = (self._base.read(self._sources[name], slice(0, 64)) for name in names)
        if not torch.equal(*samples):
            return  # whatever the config says, the checkpoint holds two matrices
        self.read_options += ("tie_word_embeddings",)
        pair = [self._changes.get(name, Change()) for name in names]
        for name, own, other in zip(names, pair, reversed(pair), strict=True):
            shared_copy = other.copy if self._adapter.config.keeps_ties else None
            change = replace(own, original=own.original or other.original)
            change.copy = own.copy or shared_copy
            if name == names[1] and other.token_rows and not (own.copy or own.down):
                change.token_rows = own.token_rows or other.token_rows
                if not self._adapter.config.trained_tokens(own.module):
                    change.module = other.module
            self._changes[name] = change

    def _find(self, trained_as: str) -> str:
        found = self._by_plain_name[plain_name(trained_as)]
        if len(found) != 1:
            raise ModelError(
                f"the adapter changes {trained_as}, and its base has "
                f"{'several such tensors' if found else 'no such tensor'}; {_NAME_THE_BASE}"
            )
        return found[0]

    def _base_shape(self, name: str) -> tuple[int, ...]:
        return self._base.shape(self._sources[name])

    def _check_shapes(self, name: str, change: Change) -> None:
        """torch would broadcast some wrong shapes without a word."""
        shape, of_base = self.shape(name), self._base_shape(name)
        skip = plain_name(name).startswith(("embed_tokens", "lm_head"))  # whose rows may be resized
        fits = {change.copy or change.original: shape[skip:] == of_base[skip:]}
        rows, columns = math.prod(shape[:1]), math.prod(shape[1:])
        outputs, inputs = (columns, rows) if change.is_lookup else (rows, columns)
        if change.down and change.up:
            rank = self._tensors.shape(change.down)[0]
            fits[change.down] = self._size(change.down) == rank * inputs
            fits[change.up] = self._size(change.up) == rank * outputs
        for vector in filter(None, (change.magnitude, change.added_bias)):
            fits[vector] = self._size(vector) == outputs
        if change.token_rows:
            tokens = self._adapter.config.trained_tokens(change.module) or []
            are_known = all(0 <= token < rows for token in tokens)
            is_whole = self._tensors.shape(change.token_rows) == (len(tokens), columns)
            fits[change.token_rows] = are_known and is_whole
        for stored, does_fit in fits.items():
            if stored and not does_fit:
                raise self._adapter.refusal(
                    stored,
                    f"whose shape {self._tensors.shape(stored)} does not fit the base's {of_base}; "
                    f"{_NAME_THE_BASE}",
                )

    def _size(self, stored: str) -> int:
        return math.prod(self._tensors.shape(stored))

    def _start(self, name: str) -> tuple[Checkpoint, str]:
        """Where the tensor is before anything is added to it."""
        change = self._changes.get(name, Change())
        saved = change.copy or change.original
        return (self._tensors, saved) if saved else (self._base, self._sources[name])

    def _summed(self, name: str, rows: slice) -> Tensor:
        change, (checkpoint, stored) = self._changes[name], self._start(name)
        start = checkpoint._floats(stored, rows)
        if change.added_bias:
            scale = self._adapter.config.scale(change.module)
            return start + scale * self._tensors.tensor(change.added_bias)[rows]
        if not (change.down and change.up):
            return start
        down, up = (self._tensors.tensor(each).flatten(1) for each in (change.down, change.up))
        left, right = (down.T, up.T) if change.is_lookup else (up, down)
        scale = self._adapter.config.scale(change.module)
        return torch.addmm(start.flatten(1), left[rows], right, alpha=scale).view(start.shape)

    def _dora_factor(self, name: str, stored: str, summed: Tensor, rows: slice) -> Tensor:
        """DoRA keeps each output's direction, and gives it a length that was trained apart."""
        magnitude = self._tensors.tensor(stored).flatten()
        if not self._changes[name].is_lookup:
            factor = magnitude[rows] / summed.flatten(1).norm(dim=1)
            return factor.view(-1, *[1] * (summed.ndim - 1))
        if name not in self._column_norms:
            count, width = self.shape(name)
            slices = LazyMatrix(count, width, lambda each: self._summed(name, each)).slices()
            self._column_norms[name] = torch.stack([s.norm(dim=0) for s in slices]).norm(dim=0)
        return magnitude / self._column_norms[name]

    def _with_trained_tokens(self, name: str, stored: str, merged: Tensor, rows: slice) -> Tensor:
        """Though PEFT calls them a delta, these rows replace the base's."""
        tokens = torch.tensor(self._adapter.config.trained_tokens(self._changes[name].module))
        places = tokens - rows.indices(self.shape(name)[0])[0]
        inside = (places >= 0) & (places < len(merged))
        return merged.index_copy(0, places[inside], self._tensors.tensor(stored)[inside])
