"""The table in docs/models.md. `python -m tests.models.table` rewrites it."""

import re
from pathlib import Path

from tests.support.families import FAMILIES

PAGE = Path(__file__).parents[2] / "docs/models.md"
HEADER = "| Family | Stored as | Path | Several ranks | The export loads on |\n|---|---|---|---|---|\n"


def current_page():
    """Rows of the table of families that differ only in their storage share a line."""
    storages = {}
    for family in FAMILIES.values():
        facts = family.title, family.path, "yes" if family.ranks else "no", f"`{family.architecture}`"
        storages.setdefault(facts, {})[family.storage.split()[0]] = None
    lines = [f"| {title} | {', '.join(own)} | {' | '.join(facts)} |\n" for (title, *facts), own in storages.items()]
    page, tables = re.subn(r"^\| Family \|.*\n(\|.*\n)+", HEADER + "".join(lines), PAGE.read_text(), flags=re.M)
    assert tables == 1
    return page


if __name__ == "__main__":
    PAGE.write_text(current_page())
