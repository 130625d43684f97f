import pytest

from benchmarks.inputs import Inputs
from benchmarks.measure import BenchmarkError

ROW = '{"question": "Why?", "answer": "So."}'


def test_rows_are_read_as_windows_saves_them_and_a_bad_one_is_named(model, tmp_path):
    inputs, path = Inputs(model), tmp_path / "rows.jsonl"
    path.write_text(f"\N{BYTE ORDER MARK}{ROW}\r\n\r\n{ROW}", encoding="utf-8")
    assert [(len(row.prompt), len(row.completion)) for row in inputs.gsm8k_rows(2, path)] == [(5, 4)] * 2
    for bad in ("[]", "{", '{"question": "Why?", "answer": 7}'):
        path.write_text(f"{ROW}\n\n{bad}")
        with pytest.raises(BenchmarkError, match=r"rows\.jsonl:3 needs"):
            inputs.gsm8k_rows(2, path)
