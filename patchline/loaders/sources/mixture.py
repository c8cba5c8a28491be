"""Several sources with the share of the images that each is to give. schedule/mixing.py draws from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from patchline.errors import PatchlineError
from patchline.loaders.sample import Sample
from patchline.loaders.sources.base import Source
from patchline.loaders.sources.media import joined_media

SOURCE_INDEX = "source_index"  # the column that says which source an image is from
_NAMED_SOURCES = 5


@dataclass(frozen=True, slots=True)
class MixedSample(Sample):
    """A sample of a mixture. Its id may be in another source too, and may come several times in an epoch."""

    turn: int = 0  # which pass over its source it is from

    @property
    def image_key(self) -> str:
        """What tells its image from the others of the mixture."""
        return f"{self.metadata[SOURCE_INDEX]}/{self.id}"

    @property
    def draw_key(self) -> str:
        """What its augmentation is drawn from, so that each of its repeats gets another."""
        return f"{self.turn}/{self.image_key}"


class Mixture(Source):
    """Sources to be mixed by `weights`. One whose weight is 0 is never read."""

    def __init__(self, members: Sequence[Source], weights: Sequence[float]) -> None:
        if len(members) != len(weights):
            raise PatchlineError(
                f"weights has {len(weights)} numbers for {len(members)} source{'s' * (len(members) > 1)}: "
                "give the sources as a list, and a weight for each"
            )
        more = f" and {len(members) - _NAMED_SOURCES:,} more" if len(members) > _NAMED_SOURCES else ""
        super().__init__(f"the mixture of {', '.join(member.name for member in members[:_NAMED_SOURCES])}{more}")
        self.members = members
        self.media = joined_media(member.media for member in members)
        total = sum(map(Fraction, weights))
        # Rounding makes 0.7 and 0.3 the same mixture as 7 and 3.
        self.shares = [float(f"{float(Fraction(weight) / total):.12g}") for weight in weights]
        self.drawn = {index: member for index, member in enumerate(members) if self.shares[index]}
        self.skipped = sum(member.skipped for member in members)

    @property
    def parts(self) -> Sequence[Source]:
        return [part for member in self.drawn.values() for part in member.parts]
