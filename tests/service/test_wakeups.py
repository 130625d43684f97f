import pytest

from tinsmith_service.core import Wakeups


@pytest.mark.parametrize(
    ("run_id", "position", "wakes"),
    [("r", 4, False), ("r", 5, True), ("r", 6, True), ("r", None, True), ("other", None, False)],
)
def test_a_call_is_woken_only_by_progress_that_may_have_reached_it(run_id, position, wakes):
    wakeups = Wakeups()
    with wakeups.listen("r") as listener:
        listener.position = 5
        wakeups.notify(run_id, position)
        assert listener.is_set() == wakes
