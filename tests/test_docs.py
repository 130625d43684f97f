"""The docs' links lead somewhere, and their Python runs."""

import re
from pathlib import Path

import pytest

from tests.support.models import SMOL

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *sorted((ROOT / "docs").rglob("*.md")), ROOT / "benchmarks/results.md"]
NUMBER = r"-?\d+\.\d+(e-?\d+)?"
PRINTS = {
    ("README.md",): [rf"{step} -\d+\.\d+" for step in range(5)],
    ("docs/guides/rl-loop.md",): [
        *(rf"{step} {{'reward': .*}}" for step in (1, 2, 3)),
        r"tinsmith://\S+/weights/brief",
    ],
    ("docs/sdk.md", "docs/losses.md"): [
        r"\[SupportedModel\(.*",
        rf"{NUMBER} {NUMBER}",
        *[rf".* {NUMBER} (stop|length)"] * 4,
        rf"\[None, {NUMBER}, {NUMBER}]",
        r"\['\S+:v\d+'.*]",
        r"{'metal': '(tin|lead)'}",
        rf"\[{NUMBER}, {NUMBER}]",
        r"{'.*Rollout.*",
        r"\['tinsmith://.*']",
        r"Quotas\(.*tokens_per_day=50000000.*",
        NUMBER,
    ],
    ("docs/recipes.md",): [rf"tinsmith://\S+ {NUMBER}"],
    ("docs/runs.md",): [r"tin-0\.001"],
    ("docs/sweeps.md",): [r"learning-rate-0.001 tinsmith://\S+ {}"],
    ("docs/architecture.md",): [r"""\[['"].*['"], ['"].*['"]]"""],
}
"""The pages that are run together here, and a pattern for each line that they print."""
RUN_ELSEWHERE = {
    "episodes.md": "service/episodes/test_episodes.py",
    "chat.md": "sdk/chat/test_families.py",
    "checkpoints.md": "service/exchange/test_exports.py",
    "optimize.md": "sdk/agents/test_retrieval.py",
    "rl.md": "sdk/recipes/test_examples.py",
    "serving.md": "service/openai/test_completions.py",
    "ship.md": "service/exchange/test_gguf_export.py",
    "tinker.md": "service/tinker/test_tinker_training.py",
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    broken = []
    for target, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        if not path.exists() or (anchor and anchor not in anchors(path)):
            broken.append(f"{target}#{anchor}")
    assert not broken


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_no_page_has_python_that_no_test_runs():
    with_python = {page.name for page in PAGES if "```python" in page.read_text()}
    assert with_python == {*RUN_ELSEWHERE, *(Path(page).name for pages in PRINTS for page in pages)}
    assert all(page in (ROOT / "tests" / test).read_text() for page, test in RUN_ELSEWHERE.items())


@pytest.mark.parametrize("pages", PRINTS, ids=str)
def test_code(pages, service, model, monkeypatch, capsys):
    monkeypatch.setenv("TINSMITH_URL", service.url)
    monkeypatch.setenv("TINSMITH_API_KEY", service.key)
    blocks = [block for page in pages for block in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)]
    exec("\n".join(blocks).replace(SMOL, model), {})
    printed = capsys.readouterr().out
    assert re.fullmatch("".join(f"{line}\n" for line in PRINTS[pages]), printed), printed
