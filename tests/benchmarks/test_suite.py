"""Every workload of `all` at toy size, beside the real peers. The suite itself refuses a side whose counts are off."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.measure import BenchmarkError, Job
from benchmarks.run import run
from benchmarks.suite import Settings, Suite
from benchmarks.work import Groups, Shape, Sizes
from benchmarks.workloads import GROUPS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")

TOY = Sizes(
    rl_step=Groups(2, 12, 4, 3),
    long_replies=Groups(1, 4, 4, 6),
    sft_rows=8,
    dpo_pairs=4,
    dpo_tokens=(6, 6, 6),
    async_step=Groups(2, 4, 2, 3),
    async_steps=2,
    episodes=Groups(1, 4, 2, 3),
    decode=Groups(4, 6, 1, 3),
    decode_one=Groups(1, 6, 1, 3),
    adapters=2,
    tenants=2,
    tenant_step=Groups(1, 4, 2, 3),
    saturating=Groups(4, 24, 2, 8),
    hybrid=Shape(32, 4),
    mixture=Shape(32, 1),
    round_trips=3,
    datums=2,
    datum_tokens=8,
    long_datum_tokens=200,
    longest_datum_tokens=200,
    one_prompt=Groups(1, 12, 4, 3),
    open_runs=5,
    resident_runs=1,
    samplers=10,
)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_every_workload(model, tmp_path, capsys):
    rows, output = tmp_path / "rows.jsonl", tmp_path / "build" / "bench.json"
    rows.write_text("".join(json.dumps({"question": f"{n}?", "answer": "1" * n}) + "\n" for n in range(10)))
    settings = Settings(model, repeats=1, gsm8k=rows, sizes=TOY, matrix_size=64, smoke=True)
    assert run(GROUPS["all"], settings, output) == {}

    record = json.loads(output.read_text())
    results, printed = record["workloads"], capsys.readouterr().out
    assert list(results) == GROUPS["all"]
    assert record["matrix_rate"] == max(max(rates.values()) for rates in record["matrix_rates"].values())
    for name, result in results.items():
        assert all(side["peak_bytes"] > 1e6 and len(side["repeats"]) == 1 for side in result["measurements"].values())
        assert result["targets"]
        for target in result["targets"]:
            assert target["title"] in printed
            assert target["verdict"] != "not checked" or (name == "decode-one" and "llama.cpp" in result["notes"][0])

    def readings(name, key):
        return [side["repeats"][0][key] for side in results[name]["measurements"].values()]

    assert readings("rl-step", "tokens") == [2 * 4 * (12 + 3)] * 3
    assert readings("long-replies", "loss_tokens") == [4 * 6] * 2
    assert readings("sft", "loss_tokens") == [sum(n + 1 for n in range(2, 10))] * 2
    assert readings("hybrid-rl-step", "generated_tokens") == [2 * 4 * 3] * 2
    assert readings("moe-sft", "loss_tokens") == readings("sft", "loss_tokens")
    assert readings("open-runs", "difference") == [0]
    step = results["rl-step"]["measurements"]["Tinsmith"]["repeats"][0]
    assert step["grad_norm"] > 0
    decoding = results["decode"]["measurements"]["Tinsmith"]["repeats"][0]
    assert decoding["one_cached_tokens"] == decoding["many_cached_tokens"] == 4 * (6 - 1)
    # These hold only if the probe sees the engine.
    trips = results["overhead"]["measurements"]["round trips"]["repeats"][0]
    assert all(0 < trips[f"{name}_overhead"] < trips[f"{name}_seconds"] for name in ("optim_step", "sample"))
    assert results["tenants"]["measurements"]["beside training"]["repeats"][0]["training_passes"] >= 1


def flaky_llama_cpp(folder, silent_runs, exit_code):
    """A job whose program ends without a result so many times, and then gives one. Returns its log of runs too."""
    program, runs = folder / f"bench-{exit_code}", folder / f"runs-{exit_code}"
    program.write_text(
        f"#!/bin/sh\necho >> {runs}\n[ $(wc -l < {runs}) -le {silent_runs} ] && exit {exit_code}\n"
        """echo '{"pl": 4, "tg": 3, "t_tg": 0.5}'\n"""
    )
    program.chmod(0o755)
    return Job("llama_cpp.run", program=str(program), model_file="", groups=TOY.decode, steps=2, options=[]), runs


def test_a_crashed_peer_fails_one_workload_and_a_lost_result_none(model, tmp_path):
    crashing, crashes = flaky_llama_cpp(tmp_path, silent_runs=1, exit_code=3)
    silent, runs = flaky_llama_cpp(tmp_path, silent_runs=2, exit_code=0)
    with Suite(Settings(model, repeats=1, smoke=True)) as suite:
        with pytest.raises(BenchmarkError, match=r"llama_cpp\.run ended with exit code 1"):
            suite.measure(crashing, {"left waiting": silent})
        sides = suite.measure(silent, {"peer": silent})
    assert [(side.each("batch_tokens"), side.each("batch_seconds")) for side in sides.values()] == [([12], [0.5])] * 2
    assert (len(crashes.read_text()), len(runs.read_text())) == (1, 2 + 4)


def test_our_client_is_light():
    modules = ", ".join(f"benchmarks.sides.ours.{name}" for name in ("alone", "growth", "round_trips", "tenants"))
    code = f"import sys, {modules}; assert not {{'torch', 'transformers'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)
