"""The column `label`: the name of an image's class folder.

It follows from the id, so it is no part of an input's stamp, and stored rows can get it without being embedded again.
It holds names because a new class would shift the indices of the classes after it.
"""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from patchline.pipelines.store.columns import conform
from patchline.pipelines.store.ledger import Ledger
from patchline.pipelines.store.parts import encode_part, part_name

LABEL = "label"


def with_labels(table: Any, classes: Sequence[str]) -> Any:
    """Give each row that has no label its class folder. An image in none of `classes` keeps a null.

    The classes are spelled as at the start of an id, which in an archive has further folders before them.
    """
    pattern = f"^(?P<folder>(?:[^/]*/){{{classes[0].count('/')}}}(?P<name>[^/]*))/"
    found = pc.extract_regex(table["id"], pattern)
    is_class = pc.is_in(pc.struct_field(found, "folder"), pa.array(classes, pa.string()))
    labels = pc.if_else(is_class, pc.struct_field(found, "name"), None)
    if LABEL not in table.column_names:
        return table.append_column(LABEL, labels)
    stored = conform(table, pa.schema({LABEL: pa.string()}))[LABEL]
    return table.set_column(table.column_names.index(LABEL), LABEL, pc.coalesce(stored, labels))


def label_stored_rows(ledger: Ledger, classes: Sequence[str]) -> None:
    """Rewrite the parts that were written without labels."""
    for unit in ledger.units.values():
        for piece, part in enumerate(unit.parts):
            stored = part.columns([name for name in ("id", LABEL) if name in part.schema.names])
            if not with_labels(stored, classes).equals(stored):
                table = with_labels(part.table(), classes)
                data = encode_part(table, part.rejects, is_last=part.is_last, skipped=part.skipped)
                ledger.folder.write(part_name(unit.number, piece), data, replace=True)
