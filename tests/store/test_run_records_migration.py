"""Runs from before revision 0013 get their names and held-out metrics."""

import pytest
from sqlalchemy import MetaData, select

from tinsmith_store.tables import Run

SAMPLES = {str: "x", int: 1, float: 0.1, bool: True, dict: {}}


@pytest.mark.slow
def test_names_and_the_latest_held_out_metrics_are_copied(empty_database):
    empty_database.migrate("0012")
    names = {"named": {"name": "é"}, "odd": {"name": "a\0"}, "bare": {}}
    points = [("eval/loss", 2, 0.5), ("eval/loss", 1, 9), ("eval/kl", 1, 3), ("loss", 3, 7)]
    with empty_database.write() as session:
        (old := MetaData()).reflect(session.connection(), only=["runs", "metrics"])

        def insert(name, /, **given):
            needed = {c.name: SAMPLES.get(c.type.python_type, {}) for c in old.tables[name].c if not c.nullable}
            session.execute(old.tables[name].insert().values(needed | given))

        insert("tenants")
        for id_, metadata in names.items():
            insert("runs", id=id_, request_id=id_, user_metadata=metadata)
        for name, step, value in points:
            insert("metrics", run_id="named", name=name, step=step, value=value)
    empty_database.upgrade()
    with empty_database.read() as session:
        found = {run.id: (run.name, run.held_out) for run in session.scalars(select(Run))}
    held_out = {"eval/loss": [2, 0.5], "eval/kl": [1, 3]}
    assert found == {"named": ("é", held_out), "odd": (None, None), "bare": (None, None)}
