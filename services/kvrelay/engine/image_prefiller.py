"""Turns a sequence's images into what the decoder takes, a slice at a time."""

from collections.abc import Generator
from weakref import WeakValueDictionary

import numpy as np
import torch
from cachetools import LRUCache
from numpy.typing import NDArray

from kvrelay.core.bundle import Bundle
from kvrelay.core.errors import InvalidRequestError, ModelError
from kvrelay.engine.background import BackgroundTasks
from kvrelay.engine.capacity import tile_slots
from kvrelay.engine.sequence import Sequence
from kvrelay.models.backend import Backend
from kvrelay.models.cross_attention import mask_at
from kvrelay.models.decoder import Decoder
from kvrelay.models.families import family_named
from kvrelay.models.rope import mrope_position_ids
from kvrelay.models.vision.tower import ImageFeatures
from kvrelay.prompt.images.tiles import Tiler

FEATURE_CACHE_BYTES = 32 << 20

_Key = tuple[bytes, bytes]  # a cache scope, and an image's digest


class Encoding:
    """One image on its way through the tower. Any request that wants it advances it."""

    def __init__(self, steps: Generator[None, None, ImageFeatures]) -> None:
        self.features: ImageFeatures | None = None
        self._steps = steps

    def advance(self) -> bool:
        """False once it has ended. It has no features then if a step failed for another request."""
        try:
            next(self._steps)
        except StopIteration as end:
            self.features = self.features or end.value
            return False
        return True


class ImagePrefiller:
    """Runs the vision tower. Requests of one cache scope share the work on equal images."""

    def __init__(
        self,
        bundle: Bundle,
        backend: Backend,
        decoder: Decoder,
        cache: bool,
        background: BackgroundTasks,
    ) -> None:
        self._config = bundle.config
        self._cross = decoder.cross
        self._background = background
        # The newest image's features are kept even if they alone are over the limit.
        self._cache: LRUCache[_Key, ImageFeatures] = LRUCache(
            FEATURE_CACHE_BYTES, lambda features: min(features.rows.nbytes, FEATURE_CACHE_BYTES)
        )
        # Each lasts for as long as a request waits for it.
        self._encodings: WeakValueDictionary[_Key, Encoding] = WeakValueDictionary()
        self._shares = cache
        vision = family_named(bundle.config.family).vision
        self._vision = None
        if vision and bundle.config.vision:
            tower = vision.tower(bundle.config, backend, decoder.attention)
            self._vision = Tiler.load(bundle.prompt_folder), tower
            with bundle.blaming("its image settings", ModelError):
                self._vision[0].settings.require_fit(bundle.config.vision)
        self.images_encoded = 0

    def warm(self) -> None:
        """Start the process that reads image files, so that the first one need not wait."""
        if self._vision:
            self._vision[0].warm()

    def advance(self, sequence: Sequence) -> None:
        """Do about one layer's work. Call it until the sequence no longer `needs_images`."""
        sequence.encoding = sequence.encoding or self._prepare(sequence)
        try:
            next(sequence.encoding)
        except StopIteration:
            sequence.encoding = None
            sequence.images_ready = True

    def rows(self, sequence: Sequence, start: int, stop: int) -> list[tuple[int, torch.Tensor]]:
        """The image rows that fall among these positions, each with its offset from `start`."""
        found = []
        for index, features in sequence.features.items():
            spans = sequence.job.prompt.images[index].spans
            for tile, span in enumerate(spans):
                first, last = max(start, span.start), min(stop, span.stop)
                if first < last:
                    shift = tile * span.length - span.start
                    found.append((first - start, features.rows[first + shift : last + shift]))
        return found

    def position_ids(self, sequence: Sequence, start: int, stop: int) -> NDArray[np.int64] | None:
        """M-RoPE's position ids as [token, 3], or None where no image has moved them."""
        images = sequence.job.prompt.images
        if images and self._config.text.has_image_positions:
            return mrope_position_ids(images, start, stop)
        return None

    def masks(self, sequence: Sequence, start: int, stop: int) -> list[bytes]:
        """Each position's cross-attention mask. Past the prompt, the last row repeats."""
        if not sequence.features:
            return [sequence.cross_mask] * (stop - start)
        images = [
            (image.spans[0].start, sequence.features[index].tiles)
            for index, image in enumerate(sequence.job.prompt.images)
        ]
        max_tiles = tile_slots(self._config, images=1)
        return [mask_at(position, images, max_tiles) for position in range(start, stop)]

    def _prepare(self, sequence: Sequence) -> Generator[None]:
        prompt = sequence.job.prompt
        for index in sequence.pending_images:
            features = sequence.features.get(index) or (yield from self._features(sequence, index))
            spans = prompt.images[index].spans
            self._require_room(index, "tiles", features.tiles, len(spans))
            self._require_room(index, "positions", len(features.rows), sum(s.length for s in spans))
            sequence.features[index] = features
        if self._cross and (group := self._config.text.cache.cross) is not None:
            rows = torch.cat([sequence.features[i].rows for i in range(len(prompt.images))])
            self._cross.clear(sequence.block_tables[group])
            for layer in self._config.text.cross_layers:
                self._cross.store(layer, rows, sequence.block_tables[group])
                yield

    def _features(self, sequence: Sequence, index: int) -> Generator[None, None, ImageFeatures]:
        placed, name = sequence.job.prompt.images[index], f"image {index + 1}"
        key = sequence.job.prompt.cache_scope, placed.digest
        if features := (yield from self._from_others(key)):
            return features
        if self._vision is None:
            raise InvalidRequestError(f"{name} was sent to a model that takes text only")
        tiler, tower = self._vision
        file = placed.image
        reading = self._background.start(
            "images", len(file.data), lambda: tiler.tiles(file, name), sequence.caller
        )
        sequence.reading = reading  # the scheduler passes over the sequence until it is done
        while not reading.done():
            yield
        sequence.reading, tiles = None, reading.result()
        self._require_room(index, "tiles", len(tiles.pixels), len(placed.spans))
        while not (features := (yield from self._from_others(key))):  # one may have been quicker
            encoding = Encoding(self._counted(key, tower.encode(tiles)))
            if self._shares:
                self._encodings[key] = encoding
            if features := (yield from _finished(encoding)):
                break
        return features

    def _from_others(self, key: _Key) -> Generator[None, None, ImageFeatures | None]:
        if encoding := self._encodings.get(key):
            yield from _finished(encoding)
        return (encoding and encoding.features) or self._cache.get(key)

    def _counted(
        self, key: _Key, steps: Generator[None, None, ImageFeatures]
    ) -> Generator[None, None, ImageFeatures]:
        features = yield from steps
        self.images_encoded += 1
        if self._shares:
            self._cache[key] = features
        return features

    def _require_room(self, index: int, unit: str, count: int, room: int) -> None:
        if not self._cross and count != room:
            raise InvalidRequestError(
                f"image {index + 1} has {count} {unit}, but the prompt has room for {room}"
            )


def _finished(encoding: Encoding) -> Generator[None, None, ImageFeatures | None]:
    while encoding.advance():
        yield
    return encoding.features
