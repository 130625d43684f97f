"""Limits as people type them."""

import random

import pytest

from tinsmith import BadRequestError
from tinsmith.protocol.amounts import LARGEST, read_limit, write_limit


@pytest.mark.parametrize(
    ("amount", "of_bytes", "text"),
    [
        (0, False, "0"),
        (1024, False, "1024"),
        (1_500_000, False, "1.5M"),
        (50_000_001, False, "50000001"),
        (20 << 30, True, "20GiB"),
        (20 * 10**9, True, "20GB"),
    ],
)
def test_a_limit_is_written_briefly(amount, of_bytes, text):
    assert (write_limit(amount, of_bytes), read_limit(text)) == (text, amount)


def test_every_limit_reads_back_exactly():
    draw = random.Random(0)
    rounds = [draw.randrange(5000) * draw.choice([2, 10]) ** draw.randrange(16) for _ in range(2000)]
    for amount in [LARGEST, *rounds, *(each + 1 for each in rounds)]:
        assert read_limit(write_limit(amount)) == read_limit(write_limit(amount, of_bytes=True)) == amount


@pytest.mark.parametrize("text", ["", "-1", "1e6", "1,500", "5B", "50 000", "0.5", "1.0001k", "٣", str(LARGEST + 1)])
def test_what_could_be_misread_is_refused(text):
    with pytest.raises(BadRequestError):
        read_limit(text)
