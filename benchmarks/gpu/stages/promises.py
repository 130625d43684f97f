"""The tests of docs/promises.md, on an embedded service whose worker has the GPU. They are stated for float32."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

from ..report import Report

ROOT = Path(__file__).parents[3]
PACKAGES = ("sdk", "store", "service", "worker", "migrations")


def run(report: Report) -> None:
    results = report.folder.resolve() / "promises.xml"
    path = [*(str(ROOT / folder) for folder in PACKAGES), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"TEST_DEVICE": str(report.device), "PYTHONPATH": os.pathsep.join(path)}
    # `make test` runs them all on the CPU.
    tests = ["-n0", "tests/promises/test_06_agreement.py"] if report.toy else ["tests/promises"]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "", "-k", "embedded", f"--junitxml={results}", *tests]
    done = subprocess.run(command, cwd=ROOT, env=environment, check=False)
    report.require(done.returncode == 0, f"pytest ended with code {done.returncode}")
    counts = ElementTree.parse(results).getroot()[0].attrib
    report.note("promises", {name: int(counts[name]) for name in ("tests", "failures", "errors", "skipped")})
