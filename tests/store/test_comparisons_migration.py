"""Comparisons from before revision 0017 get the columns that a new one would have."""

import pytest
from sqlalchemy import MetaData, select

from tinsmith_service.core.sampling.playground import Settings
from tinsmith_service.core.sampling.playground.comparisons import columns_of, pair_of
from tinsmith_service.core.sampling.playground.ranking import Entrant
from tinsmith_service.core.sampling.playground.replies import Reply
from tinsmith_store.tables import Comparison

SAMPLES = {str: "x", int: 1, float: 0.1, bool: True, dict: {}}
PATH = "tinsmith://x/weights/best"


@pytest.mark.slow
def test_models_and_texts_are_copied_from_the_bodies(empty_database):
    empty_database.migrate("0016")
    # The checkpoint was last saved at the time 5, so the earliest comparison had other weights.
    cases = {4: (["é\0", "b"], 0, True), 6: (["a\r\n", "a\n"], 7, False), 7: (["a", " "], 7, False)}
    with empty_database.write() as session:
        (old := MetaData()).reflect(session.connection(), only=["checkpoints", "comparisons"])

        def insert(name, /, **given):
            needed = {c.name: SAMPLES.get(c.type.python_type, {}) for c in old.tables[name].c if not c.nullable}
            session.execute(old.tables[name].insert().values(needed | given))

        insert("tenants")
        insert("runs")
        insert("checkpoints", kind="weights", name="best", position=7, created_at=5)
        for at, (replies, _, _) in cases.items():
            body = {"prompt": "Tin?", "models": ["base", "tinker://x/weights/best"], "replies": replies}
            insert("comparisons", id=str(at), created_at=at, body=body)
    empty_database.upgrade()
    with empty_database.read() as session:
        found = session.scalars(select(Comparison).order_by(Comparison.created_at)).all()
    for comparison, (texts, position, comparable) in zip(found, cases.values(), strict=True):
        replies = [Reply(text) for text in texts]
        sides = list(zip([Entrant("base", 0), Entrant(PATH, position)], replies, strict=True))
        expected = columns_of("Tin?", Settings("base", PATH, 1, 1, False), sides, same_weights=False)
        del expected["body"]
        assert {name: getattr(comparison, name) for name in expected} == expected
        assert (pair_of(comparison, None).replies, comparison.comparable) == (replies, comparable)
