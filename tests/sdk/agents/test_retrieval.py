"""Retrieval, memory and resuming. Most tests embed with a bag of words, so that what is nearest is known."""

import json
import re
import runpy
import shutil
import signal
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from tests.support.commands import read_rows, tinsmith_command
from tests.support.endpoints import scripted_endpoint
from tests.support.manual import DOCS, commands
from tests.support.models import SMOL
from tests.support.services import Service
from tinsmith.data import DataError
from tinsmith.envs import Briefing, read_trajectories
from tinsmith.retrieval import Embedder, Entry, Index, Nearest, embedder
from tinsmith.retrieval.corpus import Section, passages_of, read_corpus

ROOT = Path(__file__).parents[3]
LOCKERS = "tests.sdk.agents.lockers:Lockers"
SIZES = ["--selection-tasks=6", "--test-tasks=6", "--batch-size=6", "--samples=2", "--max-turns=1"]
WORDS = ["[UNK]", "locker", "code", "ask", "say", *(f"n{number}" for number in range(30))]


def bag_of_words(folder, words=WORDS, **options):
    """A real Sentence Transformers model, in which each word has an axis of its own."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    weights = np.diag(np.array([0.01] + [1] * (len(words) - 1), np.float32))
    SentenceTransformer(modules=[StaticEmbedding(tokenizer, weights)], **options).save(
        str(folder), create_model_card=False
    )
    return str(folder)


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    return bag_of_words(tmp_path_factory.mktemp("words"))


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    with Service(SMOL, tmp_path_factory.mktemp("smol")) as service:
        yield service


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setenv("HF_HOME", constants.HF_HOME)  # Its default is in the cache folder too.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def corpus(tmp_path):
    (path := tmp_path / "codes.md").write_text("".join(f"# locker n{n}\ncode {n * 7}\n" for n in range(30)))
    return path


@pytest.fixture
def passages_embedded(monkeypatch):
    """Every passage that the model has been given."""
    texts, embed = [], Embedder.embed

    def watched(self, own, queries):
        texts.extend(text for text in own if "code" in text and not queries)
        return embed(self, own, queries)

    monkeypatch.setattr(Embedder, "embed", watched)
    return texts


@pytest.fixture
def optimize(serve, words, tmp_path):
    def optimize(model, *flags, out="out", fail=False):
        arguments = ["--env", serve(LOCKERS), "--model", model, "--out", tmp_path / out, *SIZES, *flags, "--json"]
        return tinsmith_command(None, "optimize", *arguments, fail=fail)

    return optimize


def asked(body):
    """The system prompt, and the locker."""
    return body["messages"][0]["content"], re.search(r"n\d+", body["messages"][1]["content"])[0]


def reader(body):
    system, locker = asked(body)
    return found[1] if (found := re.search(rf"locker {locker}\ncode (\d+)", system)) else "no"


def kept(out):
    return [line["change"] for line in read_rows(out / "history.jsonl") if line["kept"]]


@pytest.mark.slow
def test_what_a_search_fetches_is_used_afterwards(
    optimize, serve, evaluate, words, corpus, passages_embedded, tmp_path
):
    sent = {}

    def answer(body):
        system, locker = asked(body)
        sent[locker], count = system, system.count("code")
        return None if count > 2 else reader(body) if count == 2 else "no"  # More would overflow the context.

    with scripted_endpoint(answer) as endpoint:
        flags = ["--steps=0", f"--embedding-model={words}", f"--corpus={corpus}"]
        assert optimize(endpoint.name, *flags)["test"]["difference"]["pass@1"]["mean"] == 1
        assert kept(tmp_path / "out") == ["the start", "passages 2"]
        optimize(endpoint.name, *flags, out="again")

        corpus.unlink()
        shutil.rmtree(tmp_path / "cache")
        skill = (tmp_path / "out").rename(tmp_path / "moved") / "best_briefing.json"
        assert (
            evaluate(serve(LOCKERS), endpoint.name, "--tasks=6", "--skill", skill)["result"]["scores"]["pass@1"]["mean"]
            == 1
        )
        assert optimize(endpoint.name, "--steps=0", "--skill", skill, out="next")["selection_before"] == 1
        shutil.rmtree(tmp_path / "moved")
        evaluate(serve(LOCKERS), endpoint.name, "--tasks=1", "--skill", tmp_path / "next/best_briefing.json")
    locker = re.search(r"n\d+", read_trajectories(tmp_path / "next/trajectories/test-start.jsonl")[0].opening)[0]
    assert sent[locker].endswith(
        "\n\n" + Briefing.read(tmp_path / "next/best_briefing.json").fetch(f"ask locker {locker}")
    )
    assert len(passages_embedded) == len(set(passages_embedded)) == 30


@pytest.mark.slow
def test_passages_that_cost_more_than_they_gain_are_dropped(optimize, words, corpus, tmp_path):
    with scripted_endpoint(reader) as endpoint:
        optimize(endpoint.name, "--steps=0", f"--embedding-model={words}", f"--corpus={corpus}", out="first")
        optimize(endpoint.name, "--steps=0", "--skill", tmp_path / "first/best_briefing.json", "--token-cost=100")
    assert (kept(tmp_path / "first"), kept(tmp_path / "out")) == (
        ["the start", "passages 1"],
        ["the start", "passages 0"],
    )
    assert json.loads((tmp_path / "out/best_briefing.json").read_text())["format"] == 1


@pytest.mark.slow
def test_a_new_corpus_replaces_the_skills(optimize, words, corpus, passages_embedded, tmp_path):
    flags = ["--steps=0", f"--corpus={corpus}"]
    with scripted_endpoint(reader) as endpoint:
        optimize(endpoint.name, *flags, f"--embedding-model={words}", out="first")
        corpus.write_text(corpus.read_text().replace("code 0\n", "code 0 is new\n"))
        optimize(endpoint.name, *flags, "--skill", tmp_path / "first/best_briefing.json")
    assert Briefing.read(tmp_path / "out/best_briefing.json").fetch("locker n0").endswith("code 0 is new")
    assert len(passages_embedded) == 31


def imitator(body):
    """It knows every code, but says one only by luck or after an example."""
    system, locker = asked(body)
    lucky = body["temperature"] and body["seed"] % 2
    return str(int(locker[1:]) * 7) if lucky or "Reply:" in system else "no"


@pytest.mark.slow
def test_memory_holds_training_successes_and_gives_no_task_its_own(optimize, serve, evaluate, words, tmp_path):
    sent = []
    with scripted_endpoint(lambda body: sent.append(asked(body)) or imitator(body)) as endpoint:
        found = optimize(endpoint.name, "--steps=2", "--max-edits=0", "--memory", f"--embedding-model={words}")
        evaluate(
            serve(LOCKERS), endpoint.name, "--split=train", "--tasks=12", "--skill", tmp_path / "out/best_briefing.json"
        )
    assert kept(tmp_path / "out") == ["the start", "memories 1"] and found["test"]["difference"]["pass@1"]["mean"] == 1
    played = [e for step in (1, 2) for e in read_trajectories(tmp_path / f"out/trajectories/step-{step}.jsonl")]
    memories = Briefing.read(tmp_path / "out/best_briefing.json").memories.index.entries
    assert sorted(each.opening for each in memories) == sorted({e.opening for e in played if e.success})
    assert all(each.task["seed"] % 3 == 0 and "Reply: no" not in each.text for each in memories)
    assert all("Task: " in system for system, _ in sent[-12:])
    assert not [locker for system, locker in sent if f"locker {locker}\n" in system]


@pytest.mark.slow
def test_a_task_that_begins_differently_each_time_still_gets_no_memory_of_itself(words):
    entries = [Entry("own", "locker n1 at noon", {"seed": 3}), Entry("other", "locker n2", {"seed": 6})]
    nearest = Nearest(Index.build(Embedder.open(words), entries), 2)
    assert nearest.fetch("locker n1", {"seed": 9}) == ["own", "other"]
    assert nearest.fetch("locker n1", {"seed": 3}) == ["other"]


@pytest.mark.slow
def test_a_killed_search_resumes_to_the_same_result(optimize, serve, tmp_path):
    """It is killed 3 calls into a step, 2 into its proposal, 3 into its selection, and 2 into the last test."""
    calls, doomed, lock = [], {}, threading.Lock()

    def answer(body):
        with lock:
            calls.append(json.dumps(body))
            if doomed and (left := doomed.pop("after") - 1):
                doomed["after"] = left
            elif doomed:
                doomed.pop("process").kill()
        if body["model"] == "proposer":
            return json.dumps([{"op": "append", "text": "Reply: 1" if "Try." in calls[-1] else "Try."}])
        return imitator(body)

    with scripted_endpoint(answer) as endpoint:
        flags = ["--steps=2", f"--proposer={endpoint.url}#proposer", "--concurrency=1"]
        whole = optimize(endpoint.name, *flags, out="whole")
        needed, calls[:] = Counter(calls), []
        command = [sys.executable, "-m", "tinsmith", "optimize", "--env", serve(LOCKERS), "--model", endpoint.name]
        for after in (9, 14, 5, 34):
            with lock:
                process = subprocess.Popen([*command, *SIZES, *flags, "--out", tmp_path / "out"])
                doomed.update(after=after, process=process)
            assert process.wait() == -signal.SIGKILL
        assert optimize(endpoint.name, *flags) == whole and kept(tmp_path / "out") == ["the start", "step 2"]
        repeated = Counter(calls) - needed
        assert sum(repeated.values()) == 3 + 2 + 3 + 2
    for name in ("history.jsonl", "report.json", "best_briefing.json", "best_skill.md"):
        assert (tmp_path / "out" / name).read_text() == (tmp_path / "whole" / name).read_text()
    assert optimize(endpoint.name, *flags, "--env=http://127.0.0.1:1") == whole  # It needs neither server.


@pytest.mark.slow
def test_a_search_stops_when_its_environment_goes_and_then_resumes(optimize, words, corpus, tmp_path):
    from tests.sdk.agents.lockers import Lockers

    calls = []

    def answer(body):
        calls.append(body)
        Lockers.is_down = len(calls) == 7 or Lockers.is_down
        return reader(body)

    flags = ["--steps=1", "--memory", f"--corpus={corpus}", f"--embedding-model={words}"]
    with scripted_endpoint(answer) as endpoint:
        try:
            assert "is down" in optimize(endpoint.name, *flags, fail=True)
        finally:
            Lockers.is_down = False
        assert "whose max_passages is 8" in optimize(endpoint.name, *flags, "--max-passages=2", fail=True)
        assert optimize(endpoint.name, *flags) == optimize(endpoint.name, *flags, out="whole")
        corpus.write_text("# locker n1\ncode 8")
        assert "whose corpus's SHA-256" in optimize(endpoint.name, *flags, fail=True)
    assert read_rows(tmp_path / "out/history.jsonl") == read_rows(tmp_path / "whole/history.jsonl")


@pytest.mark.slow
def test_an_endpoints_outage_is_not_blamed_on_a_candidate(optimize, tmp_path):
    (manual := tmp_path / "manual").write_text("Reply: 1")
    flags, outage = ["--steps=0", f"--document={manual}"], []

    def answer(body):
        if outage == [] and "Reply: 1" in asked(body)[0]:
            outage.append("now")
        return {"content": 7} if outage == ["now"] else imitator(body)  # Garbage, which is not retried.

    with scripted_endpoint(answer) as endpoint:
        assert "episodes that worked now break" in optimize(endpoint.name, *flags, fail=True)
        outage[:] = ["over"]
        optimize(endpoint.name, *flags)
    assert [line["score"] for line in read_rows(tmp_path / "out/history.jsonl")] == [0, 1, 0]


def test_a_folder_with_other_files_is_left_alone(tmp_path):
    (tmp_path / "best_skill.md").write_text("Mine.")
    said = tinsmith_command(
        None, "optimize", "--env=e", "--model=http://127.0.0.1:1/v1#m", "--out", tmp_path, fail=True
    )
    assert "not empty" in said and [path.name for path in tmp_path.iterdir()] == ["best_skill.md"]


@pytest.mark.slow
def test_training_fetches_too(optimize, serve, service, model, words, corpus, tmp_path):
    with scripted_endpoint(reader) as endpoint:
        optimize(endpoint.name, "--steps=0", f"--embedding-model={words}", f"--corpus={corpus}")
    skill = tmp_path / "out/best_briefing.json"
    command = ["train", "agent", "--env", serve(LOCKERS), "--model", model, "--out", tmp_path / "run", "--skill", skill]
    command += ["--batch-size=2", "--group-size=2", "--eval-tasks=1", "--max-tokens=2", "--echo=0.1"]
    tinsmith_command(service, *command, "--steps=1")
    for episode in read_trajectories(tmp_path / "run/trajectories/step-1.jsonl"):
        assert episode.opening.removeprefix("ask ") + "\ncode" in episode.segments[1].text
    skill.write_text(skill.read_text().replace('"count": 1', '"count": 2'))
    assert "whose skill's SHA-256" in tinsmith_command(service, *command, "--steps=2", fail=True)


@pytest.mark.slow
def test_a_briefing_whose_index_or_model_has_changed_is_refused(tmp_path):
    index = Index.build(Embedder.open(bag_of_words(tmp_path / "model", ["[UNK]", "fox", "dog"])), [Entry("fox")])
    index.write(tmp_path)
    (path := tmp_path / "briefing.json").write_text(json.dumps(Briefing(passages=Nearest(index, 1)).as_json()))
    assert Briefing.read(path).fetch("half a pair: \ud800") == "Reference:\n\nfox"

    bag_of_words(tmp_path / "model", ["[UNK]", "fox", "cat"])
    for loaded in (embedder._load, embedder._tokenizer):
        loaded.cache_clear()
    with pytest.raises(DataError, match="another model"):
        Briefing.read(path)
    assert not np.allclose(Index.build(index.embedder, [Entry("dog")]).vectors, [[0, 0, 1]])
    [file] = (tmp_path / "indexes").iterdir()
    file.write_bytes(file.read_bytes()[:-40])
    with pytest.raises(DataError, match="damaged"):
        Briefing.read(path)
    file.unlink()
    with pytest.raises(DataError, match=r"cannot read .*indexes"):
        Briefing.read(path)


@pytest.mark.slow
def test_the_models_own_prefixes_and_similarity(tmp_path):
    prompts = {"query": "ask ", "passage": "say "}
    own = Embedder.open(bag_of_words(tmp_path / "model", prompts=prompts, similarity_fn_name="euclidean"))
    query, passage = (own.embed(["code"], queries)[0, :5] for queries in (True, False))
    assert (query.tolist(), passage.tolist()) == ([0, 0, 0.5, 0.5, 0], [0, 0, 0.5, 0, 0.5])
    assert own.similarities("code", own.embed(["code"], False)) == pytest.approx([-(0.5**0.5)])
    assert Embedder.open(own.model, "", "x") == Embedder(own.model, "", "x")


def test_a_corpus_in_many_forms(tmp_path, caplog):
    files = {
        "a.md": "---\ntitle: Tools\n---\n# Saws\n## Care\nOil it.\n```\n# no heading\n```\n"
        "## Shut on Sunday\nUse\n---\nPush.",
        "b/_c.TXT": "# Plain\r\ntext",
        "d.csv": "Title;Price;Secret\nLamp;3;x\n",
        "e.jsonl": '{"text": "Row.", "tags": ["é"]}',
        **dict.fromkeys([".git/f.txt", "out/g.txt", "h.png"], "unread"),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert read_corpus([str(tmp_path)], {"secret": None}, skip=tmp_path / "out") == [
        Section("", "title: Tools\n"),
        Section("Saws > Care", "Oil it.\n```\n# no heading\n```"),
        Section("", "Saws > Shut on Sunday"),
        Section("Saws > Use", "Push."),
        Section("", "# Plain\ntext"),
        Section("Lamp", "price: 3"),
        Section("", 'Row.\ntags: ["é"]'),
    ]
    assert "not read: h.png" in caplog.text
    assert read_corpus([f"{tmp_path}/*/*.TXT"]) == [Section("", "# Plain\ntext")]


@pytest.mark.parametrize(
    ("content", "said"),
    [(None, "cannot read"), (b" \n", "no text"), (b"%PDF-1.4", "not text"), (b"caf\xe9!", "--encoding")],
)
def test_a_bad_corpus(tmp_path, content, said):
    if content:
        (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(DataError, match=said):
        read_corpus([str(tmp_path / "a.txt")])


@pytest.mark.slow
def test_the_default_model_reads_every_passage_and_message_whole():
    own = Embedder.open(embedder.DEFAULT_MODEL)
    assert (own.query_prefix, own.passage_prefix, own.room()) == ("query: ", "passage: ", 508)
    for text in ("One short line. " * 400, "长城" * 600, "x1," * 900):
        for tokens in (32, 10_000):
            passages = passages_of(
                [Section("Title", "".join(f"{at}{c}" if at % 20 == 0 else c for at, c in enumerate(text)))], own, tokens
            )
            assert all(each.startswith("Title\n") and own.count(each) <= min(tokens, 508) for each in passages)
            assert sum(each.count(text[1]) for each in passages) >= text.count(text[1])
    nearest = Nearest(Index.build(own, [Entry("Kettles boil water."), Entry("Bicycles have two wheels.")]), 1)
    filler = "Please be so kind as to answer. " * 70
    assert [nearest.fetch(filler + end)[0][0] for end in ("What makes tea hot?", "What can I ride?")] == ["K", "B"]


@pytest.mark.slow
def test_the_manuals_example_gains_by_retrieval(smol, serve, tmp_path, monkeypatch, capsys):
    from transformers import AutoTokenizer

    monkeypatch.chdir(tmp_path)
    example, page = ROOT / "examples/agents/herbal.py", (DOCS / "optimize.md").read_text()
    monkeypatch.setattr(sys, "argv", ["herbal.py", "herbal.md"])
    runpy.run_path(str(example), run_name="__main__")
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    assert len(tokenizer.encode(Path("herbal.md").read_text())) > tokenizer.model_max_length

    [command] = commands(re.search(r"^tinsmith optimize .*?(?<!\\)$", page, re.M | re.S)[0].replace("\\\n", ""))
    sizes = ["--steps=0", "--max-passages=1", "--selection-tasks=6", "--test-tasks=16"]
    found = tinsmith_command(smol, *command, "--env", serve(f"{example}:Herbal"), *sizes, "--json")
    assert found["test"]["difference"]["pass@1"]["mean"] >= 0.25
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], {})
    assert capsys.readouterr().out.startswith("Reference:\n\nBelabex\nIts flowers are red.")
