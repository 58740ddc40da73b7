"""Fills in the KV of a batch of positions."""

from torch import Tensor

from kvrelay.engine.image_prefiller import ImagePrefiller
from kvrelay.engine.sequence import Sequence
from kvrelay.models.cross_attention import CrossView
from kvrelay.models.decoder import Decoder, Segment


class TextPrefiller:
    """A decoding step is a prefill of one position, so prompts and answers share each batch."""

    def __init__(self, decoder: Decoder, images: ImagePrefiller) -> None:
        self._decoder = decoder
        self._images = images

    def fill(self, work: list[tuple[Sequence, int]]) -> dict[Sequence, Tensor]:
        """Compute each sequence's next positions, and return the rows that score its prompt.

        One that reaches its end gets its hidden row, and those of its draft.
        """
        segments = [self.segment(sequence, count) for sequence, count in work]
        outputs = self._decoder.forward(segments).split([each.outputs for each in segments])
        scoring = {}
        for (sequence, count), segment, rows in zip(work, segments, outputs, strict=True):
            if segment.cross:
                sequence.cross_mask = segment.cross.masks[-1]
            if scored := len(sequence.scoring_among(count)):
                scoring[sequence] = rows[:scored]
            if count == sequence.unfilled:
                sequence.hidden = rows[-1 - len(sequence.draft.tokens) :]
                sequence.features.clear()
        return scoring

    def segment(self, sequence: Sequence, count: int) -> Segment:
        start, stop = sequence.filled, sequence.filled + count
        draft, cross = sequence.draft.tokens, None
        if sequence.cross_blocks:
            masks = self._images.masks(sequence, start, stop + len(draft))
            cross = CrossView(sequence.cross_blocks, masks)
        return Segment(
            [*sequence.token_ids[start:stop], *draft],
            start,
            sequence.blocks,
            outputs=len(sequence.scoring_among(count)) + (stop == sequence.length) + len(draft),
            image_rows=() if cross else self._images.rows(sequence, start, stop),
            cross=cross,
        )
