"""`make bench`."""

from pathlib import Path

import click
import transformers

from .run import run
from .suite import Settings
from .workloads import GROUPS, WORKLOADS

FILE = click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path)


@click.command(context_settings={"show_default": True})
@click.argument("names", nargs=-1, type=click.Choice([*WORKLOADS, *GROUPS]))
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="A Llama, by name or folder.")
@click.option("--repeats", type=click.IntRange(1), default=3, help="Timed steps, after one to warm up.")
@click.option("--ours-only", is_flag=True, help="Leave out the peers.")
@click.option("--gsm8k", type=FILE, show_default="synthetic rows", help="JSON lines with question and answer, for sft.")
@click.option("--llama-cpp", type=FILE, show_default="from PATH", help="The program llama-batched-bench.")
@click.option("--json", "output", type=click.Path(dir_okay=False, path_type=Path), default="build/bench.json")
def main(
    names: tuple[str, ...],
    model: str,
    repeats: int,
    ours_only: bool,
    gsm8k: Path | None,
    llama_cpp: Path | None,
    output: Path,
) -> None:
    """Time the named workloads, or else those of `speed`. Run nothing else meanwhile: they use every core.

    `all` is `speed`, `models` and `growth`. `models` runs on a random hybrid and a random mixture of experts, which
    take only their tokenizer from --model. The group `cluster`, `sampler-pool` and `control-plane` need PostgreSQL,
    Redis and SeaweedFS on PATH, and `dashboard` needs Chromium.
    """
    transformers.logging.disable_progress_bar()
    chosen = dict.fromkeys(each for name in names or ["speed"] for each in GROUPS.get(name, [name]))
    model = str(Path(model).resolve()) if Path(model).is_dir() else model
    if errors := run(list(chosen), Settings(model, repeats, not ours_only, gsm8k, llama_cpp), output):
        raise click.ClickException("; ".join(f"{name}: {error}" for name, error in errors.items()))


if __name__ == "__main__":
    main(prog_name="python -m benchmarks")
