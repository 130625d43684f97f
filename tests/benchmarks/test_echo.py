"""The demonstrations that ECHO's comparison starts from."""

import pytest

pytestmark = pytest.mark.slow


def test_a_demonstration_solves_its_task_with_the_path_that_was_printed():
    from benchmarks.echo import LEVEL, Command, Terminal, demonstration  # OpenEnv takes seconds to import.

    world, kinds = Terminal(), set()
    for seed in range(0, 24, 3):
        _, task, search, found, solution = (message["content"] for message in demonstration("", seed)["messages"])
        assert world.reset(seed, difficulty=LEVEL).task == task
        assert world.step(Command(command=search)).output == found
        assert (path := found.removeprefix("./")) in solution and path not in task
        assert world.step(Command(command=solution)).metadata["success"]
        kinds.add(world.kind)
    assert len(kinds) == 3
