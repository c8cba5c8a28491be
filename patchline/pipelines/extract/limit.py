"""`run.limit`: stopping once an output has so many inputs.

The whole source is planned as in any run, and only the work is cut short. So the output is an ordinary unfinished one:
no input seems to have been removed, and a later run goes on from it as it would after Ctrl-C.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator

from patchline.pipelines.extract.planning import Task
from patchline.pipelines.store.ledger import Ledger


def within_limit(tasks: Iterable[Task], ledger: Ledger, limit: int | None, share: tuple[int, int]) -> Iterator[Task]:
    """Yield the first tasks that fit under the limit, the last of which may be cut short.

    A task of unknown length gets all the room that is left. If it turns out shorter, the next round goes on.
    """
    if limit is None:
        yield from tasks
        return
    room = _room(ledger, limit, *share)
    for task in tasks:
        if room <= 0:
            return
        if task.count is None or task.count > room:
            yield dataclasses.replace(task, limit=room)
            return
        room -= task.count
        yield task


def is_at_limit(ledger: Ledger, limit: int | None, shares: int) -> bool:
    """Whether work is left, and the limit leaves no shard room for any of it."""
    waiting = {unit.number % shares for unit in ledger.units.values() if unit.is_pending}
    return limit is not None and bool(waiting) and all(_room(ledger, limit, index, shares) <= 0 for index in waiting)


def _room(ledger: Ledger, limit: int, index: int, shares: int) -> int:
    """Count the inputs that this process may add. Shards do not talk to each other, so each has an equal part."""
    stored: Counter[int] = Counter()
    for unit, part in ledger.parts():
        stored[unit.number % shares] += part.rows + len(unit.live_rejects(part))
    own_limit = len(range(index, limit, shares))
    return min(own_limit - stored[index], limit - stored.total())
