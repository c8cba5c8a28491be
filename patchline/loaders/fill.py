"""One step's batch, with stand-ins where rejects would leave it with fewer images than the step must have."""

import itertools
from collections.abc import Sequence

from patchline.batch import Batch
from patchline.errors import PatchlineError
from patchline.loaders.assemble import Assembler, Piece
from patchline.loaders.labels import Labels
from patchline.loaders.prepare import Encoded, Preparer, Ready
from patchline.loaders.sample import Reject, Sample
from patchline.loaders.schedule.steps import Step

_MAX_FAILED_SPARES = 10_000


class Filler:
    def __init__(self, preparer: Preparer, assembler: Assembler, labels: Labels | None) -> None:
        self._preparer, self._assembler, self._labels = preparer, assembler, labels

    def labelled(self, items: Sequence[Sample | Reject]) -> Sequence[Sample | Reject]:
        return items if self._labels is None else [self._labels.check(item) for item in items]

    def __call__(self, step: Step, prepared: list[Ready | Reject]) -> tuple[Batch | None, list[Reject]]:
        rejects: list[Reject] = []
        pieces = self._pieces(prepared, rejects)
        repeats = max(step.least - _count(pieces), 0)
        if repeats:
            pieces += self._stand_ins(step, repeats, rejects)
        return self._assembler.batch(pieces, self._labels, repeats) if pieces else None, rejects

    def _pieces(self, prepared: Sequence[Ready | Reject], rejects: list[Reject]) -> list[Piece]:
        """Adds to `rejects` whatever gives no image."""
        rejects += [item for item in prepared if isinstance(item, Reject)]
        return self._assembler.pieces([item for item in prepared if isinstance(item, Ready)], self._preparer, rejects)

    def _stand_ins(self, step: Step, wanted: int, rejects: list[Reject]) -> list[Piece]:
        """A spare that fails is reported in its own step, not here."""
        spares = iter(step.spares())
        pieces: list[Piece] = []
        failed: list[Reject] = []
        while len(failed) < _MAX_FAILED_SPARES and (items := list(itertools.islice(spares, wanted - _count(pieces)))):
            probed = self._preparer.probe(self.labelled(items))
            prepared = [self._preparer.decode(x) if isinstance(x, Encoded) else x for x in probed]
            pieces += self._pieces(prepared, failed)
        good = [image for images, _ in pieces for image in images]
        if not good:
            example = "".join(f", such as {reject.id} ({reject.reason})" for reject in (rejects + failed)[:1])
            raise PatchlineError(f"there is no usable image for this step: all that were tried are rejects{example}")
        more = list(itertools.islice(itertools.cycle(good), wanted - _count(pieces)))
        return pieces + self._pieces(more, failed)


def _count(pieces: list[Piece]) -> int:
    return sum(len(images) for images, _ in pieces)
