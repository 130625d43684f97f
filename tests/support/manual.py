"""The samples of a page in docs/, aimed at a test's service and its model."""

import re
import shlex
from pathlib import Path

from tests.support.models import SMOL

DOCS = Path(__file__).parents[2] / "docs"


def samples(page, language, service):
    blocks = re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.S)
    assert blocks
    return "\n".join(blocks).replace(SMOL, service.model).replace("http://127.0.0.1:8700", service.http_url)


def commands(script):
    """The arguments of each line, all of which are calls of `tinsmith`."""
    lines = [shlex.split(line, comments=True) for line in script.splitlines()]
    assert {line[0] for line in lines} == {"tinsmith"}
    return [line[1:] for line in lines]
