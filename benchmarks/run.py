"""Runs workloads by name, and reports after each."""

import time
from collections.abc import Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

import click

from . import machine, report
from .measure import BenchmarkError
from .suite import Settings, Suite
from .workloads import WORKLOADS


def run(names: Sequence[str], settings: Settings, output: Path) -> dict[str, str]:
    """Returns the errors of the workloads that could not be measured. A missed target is a result, not an error."""
    hardware, started = machine.hardware(), time.monotonic()
    rates: dict[str, dict[str, float]] = {}
    errors: dict[str, str] = {}
    header = {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "hardware": hardware,
        "versions": machine.versions(),
        "settings": asdict(settings),
        "matrix_rates": rates,
        "errors": errors,
    }
    with Suite(settings) as suite:
        for name in names:
            click.echo(f"Running {name}", err=True)
            rates[name] = machine.matrix_rates(settings.matrix_size)
            rate, library = max((rate, library) for each in rates.values() for library, rate in each.items())
            suite.matrix_rate = rate
            try:
                suite.results[name] = WORKLOADS[name](suite)
            except BenchmarkError as error:
                errors[name] = str(error)
                click.echo(f"{name} failed: {error}", err=True)
            else:
                if len(names) > 1:
                    click.echo(report.tables({name: suite.results[name]}, rate) + "\n", err=True)
            report.write_json(output, header, suite.results, rate)
    click.echo(
        f"{settings.model} in float32 on {hardware['cores']} cores of {hardware['cpu']} ({hardware['instructions']}). "
        f"Matrix rate: {rate / 1e9:.0f} GFLOP/s ({library}).\n\n{report.tables(suite.results, rate)}\n\n"
        f"It took {(time.monotonic() - started) / 60:.1f} minutes. Every reading is in {output}."
    )
    return errors
