import pytest

from tests.support.commands import write_rows
from tinsmith.data import DataError
from tinsmith.envs.tasks import SPLITS
from tinsmith.programs.results import printed_value
from tinsmith.programs.tasks import TaskFile


def numbers(tasks):
    return {split: {int(task["Ask Me"].split()[1]) for task in tasks.first(split, 10**6)} for split in SPLITS}


def rows(count):
    return [{"id": n, "Ask Me": f"say {n}", "note": None} for n in range(count)]


def test_a_task_and_its_duplicates_keep_their_split_as_the_file_grows():
    before = numbers(TaskFile(rows(100), None, seed=0))
    again = [{"id": -n, "Ask Me": f"SAY  {n}"} for n in range(300)]
    after = numbers(TaskFile([*again, *reversed(rows(300))], None, seed=1))
    assert sum(map(len, after.values())) == 300 and all(set() < before[split] < after[split] for split in SPLITS)
    assert all(numbers(TaskFile(rows(3), None, seed=0)).values())


def test_held_out_tasks_are_taken_out_of_training(tmp_path):
    (tmp_path / "held.csv").write_text("id;Ask Me\n7;say 1\n")
    tasks = TaskFile(rows(3), tmp_path / "held.csv", seed=0)
    assert {task["id"] for task in tasks.first("train", 9)} == {0, 2}
    assert tasks.first("test", 9) == [{"id": "7", "ask_me": "say 1"}]
    marked = [row | {"split": "train"} for row in rows(3)] + [{"Ask Me": "Say 1", "split": "dev"}]
    assert numbers(TaskFile(marked, None, seed=0)) == {"train": {0, 2}, "selection": {1}, "test": {1}}


def test_a_blank_line_is_no_task_and_an_accent_has_two_spellings(tmp_path):
    (tmp_path / "tasks.csv").write_text("ask\nZo\u00eb\n  \nAda\n", encoding="utf-8")
    assert TaskFile(tmp_path / "tasks.csv", [{"ask": "Zoe\u0308"}], 0).first("train", 9) == [{"ask": "Ada"}]


def test_columns_under_other_names():
    given = [{"Ask Me": "say 1", "Fold": fold, "Key": fold, "Gold": 1} for fold in ("train", "test")]
    tasks = TaskFile(given, None, 0, {"split": "fold", "id": "key", "answer": "Gold"})
    assert tasks.first("test", 9) == given[1:] and tasks.record(given[1]).fields["answer"] == 1
    with pytest.raises(DataError, match="no task in the train split"):
        tasks.first("train", 1)
    with pytest.raises(DataError, match="no task has the column 'silver'"):
        TaskFile(given, None, 0, {"answer": "Silver"})


def test_tasks_that_an_agent_looks_up_by_their_id_are_different_tasks():
    given = [{"task_id": n, "domain": "ab"[n % 2]} for n in range(100)]
    with pytest.raises(DataError, match="--column task=YOURS"):
        TaskFile(given, None, 0)
    tasks = TaskFile(given, None, 0, {"task": "task_id"})
    assert {task["domain"] for task in tasks.first("test", 100)} == {"a", "b"} and tasks.count("train", 100) > 70


def test_a_task_reaches_the_agent_as_it_was_written(tmp_path):
    assert TaskFile(None, write_rows(tmp_path / "tasks.jsonl", rows(2)), seed=0).first("test", 5) == rows(2)


@pytest.mark.parametrize(
    ("given", "said"),
    [
        (rows(1) * 5, "1 different tasks are too few"),
        (["text"], "tasks.jsonl:1: the task is 'text'"),
        ([{"a": 1, "split": "train"}, {"a": 2}], "tasks.jsonl:2: split is missing"),
        ([{"a": 1, "split": "train"}], "no task in the test split"),
    ],
)
def test_a_bad_file_is_named(tmp_path, given, said):
    with pytest.raises(DataError, match=said):
        TaskFile(write_rows(tmp_path / "tasks.jsonl", given), None, seed=0).first("test", 1)


def test_a_commands_result_among_its_prints():
    assert printed_value('{"step": 1}\nworking\n0.5\n\n', is_answer=False) == 0.5
    assert printed_value('{"reward": 0}\n{"reward": 1}\n{"step": 2}\nbye', is_answer=False) == {"reward": 1}
    assert printed_value('{"success": true, "tool": "refund"}\n0\n', is_answer=False) == 0
    assert printed_value('{"success": true, "tool": "refund"}\nParis\n', is_answer=True) == "Paris"
    assert printed_value('{"answer": "a\\nb"}\n7\n', is_answer=True) == {"answer": "a\nb"}
    assert printed_value("working\n0.50\n", is_answer=True) == "0.50"
