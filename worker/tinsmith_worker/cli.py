"""The `worker`, `doctor` and `plan` commands.

They join the CLI through entry points, and import the rest of the package only when they run.
"""

from typing import Any

import click

from tinsmith.cli.output import json_option, print_json
from tinsmith.errors import TinsmithError
from tinsmith.extras import require_extra
from tinsmith.protocol.wire import printable
from tinsmith_store.process.settings import (
    DoctorSettings,
    EngineSettings,
    HomeSettings,
    LeaseSettings,
    ModelSettings,
    ProbeSettings,
    RedisSettings,
    RoleSettings,
    StoreSettings,
    WorkerSettings,
    server_command,
)
from tinsmith_store.process.settings.kinds import BASE_WEIGHTS, DTYPE, PARALLEL, QUANTIZE, RANKS, ROLE

from .capacity.devices import GPU_GIB, gpu_bytes
from .host.allocator import restart_with_tunables

SIZE = click.IntRange(1, 10**9)


@server_command
def worker(
    models: ModelSettings,
    role: RoleSettings,
    store: StoreSettings,
    redis: RedisSettings,
    lease: LeaseSettings,
    probe: ProbeSettings,
    settings: WorkerSettings,
    engine: EngineSettings,
) -> None:
    """Join a cluster, and serve one base model.

    Started by torchrun, all its processes together are one worker.
    """
    require_extra("worker")
    model, *more = models.require_some()
    if more:
        raise click.UsageError(f"a worker holds one base model, but was given {1 + len(more)}; choose with --model")
    restart_with_tunables()
    from .cluster import run

    run(model, role.role, store, redis, lease, probe, settings, engine)


@json_option
@click.option("--load", is_flag=True, help="Load each --model on the device, and show its path and its kernels.")
@server_command
def doctor(models: ModelSettings, home: HomeSettings, settings: DoctorSettings) -> None:
    """Check this machine, and say how to fix it.

    It checks the device, database, queue, storage and models that a service would use with the same settings, and the
    service that TINSMITH_URL names. With any of a cluster's URLs set, it checks those instead of the home.

    It also shows whether the service's models are on the fast path, which kernels are on, and why any is off.
    """
    from .doctor import examine

    context, findings = click.get_current_context(), []
    if (load := context.params["load"]) and not models.names:
        raise click.UsageError("--load needs a --model")
    for finding in examine(models.names, home.home, settings, load):
        findings.append(finding)
        if not context.params["as_json"]:
            colour = {"ok": "green", "off": "yellow", "failed": "red"}.get(finding.state)
            click.echo(f"{click.style(f'{finding.state:8}', colour)}{finding.check:10}{printable(finding.found)}")
            if finding.fix:
                click.echo(f"{'':18}-> {finding.fix}")
    if context.params["as_json"]:
        print_json(findings)
    context.exit(int(any(finding.state == "failed" for finding in findings)))


@click.command()
@click.option("--model", required=True, metavar="NAME_OR_FOLDER", help="Only its config.json is read.")
@click.option("--revision", help="A branch, tag or commit of a model from the hub.", show_default="main")
@click.option("--gpu", default="cpu", show_default=True, help=f"{', '.join(GPU_GIB)}, a size such as 48GiB, or cpu.")
@click.option("--dtype", type=DTYPE, show_default="by device")
@click.option("--quantize", type=QUANTIZE, help="As for a worker.")
@click.option("--devices", type=RANKS, help="Recommend a layout for this many, and a split between the two roles.")
@click.option("--ranks", type=RANKS, help="Estimate for this many.", show_default="1, 2, 4 and so on")
@click.option("--parallel", type=PARALLEL, help="With --ranks, as for a worker.")
@click.option("--tensor-ranks", type=RANKS, help="With --ranks, as for a worker.")
@click.option("--base-weights", type=BASE_WEIGHTS, show_default="replicated", help="With --ranks, as for a worker.")
@click.option("--role", type=ROLE, default="both", show_default=True)
@click.option("--runs", type=SIZE, default=4, show_default=True, help="Runs that are on the device together.")
@click.option("--lora-rank", type=SIZE, default=32, show_default=True, help="Of each run.")
@click.option(
    "--expert-rank", type=click.IntRange(0), show_default="an eighth of --lora-rank", help="Of each run's experts."
)
@click.option("--context", type=SIZE, default=4096, show_default=True, help="Tokens of the longest sequence.")
@click.option(
    "--kv-cache-tokens", type=SIZE, show_default="8 times the context", help="Of all that is sampled at once."
)
@click.option("--reply-tokens", type=SIZE, show_default="half the context", help="Of each reply in RL, for the split.")
@click.option("--group-size", type=SIZE, show_default="8", help="Replies to one prompt, for the split.")
@json_option
def plan(
    model: str,
    revision: str | None,
    gpu: str,
    dtype: str | None,
    devices: int | None,
    reply_tokens: int | None,
    group_size: int | None,
    as_json: bool,
    kv_cache_tokens: int | None,
    **work: Any,
) -> None:
    """Estimate a model's memory, and the ranks and layout it needs.

    With --gpu cpu, each rank is taken to have a host like this one. It exits with 1 if the model does not fit.
    """
    if (gpu := gpu.lower()) != "cpu" and not gpu_bytes(gpu):
        known = f"one of {', '.join(GPU_GIB)} or cpu, or a size such as 48GiB"
        raise click.BadParameter(f"{gpu!r} is not {known}.", param_hint="--gpu")
    work["fixed_cache"] = kv_cache_tokens is not None
    if (kv_cache_tokens := kv_cache_tokens or 8 * work["context"]) < work["context"] and work["role"] != "train":
        problem = f"{kv_cache_tokens} cannot hold one sequence of {work['context']}; raise it, or lower --context."
        raise click.BadParameter(problem, param_hint="--kv-cache-tokens")
    if (work["expert_rank"] or 0) > work["lora_rank"]:
        raise click.BadParameter(
            f"it cannot exceed --lora-rank, which is {work['lora_rank']}.", param_hint="--expert-rank"
        )
    if (reply_tokens or 0) > work["context"]:
        raise click.BadParameter(
            f"it cannot exceed --context, which is {work['context']}.", param_hint="--reply-tokens"
        )
    given = EngineSettings(**{name: work.pop(name) for name in ("ranks", "parallel", "tensor_ranks", "base_weights")})
    if given != EngineSettings() and devices:
        raise click.UsageError("--devices chooses --ranks, --parallel, --tensor-ranks and --base-weights itself")
    if given != EngineSettings() and not given.ranks:
        raise click.UsageError("--parallel, --tensor-ranks and --base-weights need --ranks")
    if (reply_tokens or group_size) and not (devices and work["role"] == "both"):
        raise click.UsageError("--reply-tokens and --group-size are for the split, which needs --devices and no --role")
    require_extra("worker")
    from .capacity.advice import Rollouts
    from .capacity.estimate import Work
    from .capacity.layout import RankLayout
    from .capacity.plan import describe_plan, make_plan

    try:
        ranks = RankLayout.asked(given, given.ranks) if given.ranks else devices
        rollouts = Rollouts(reply_tokens or -(-work["context"] // 2), group_size or 8)
        made = make_plan(model, gpu, dtype, ranks, Work(**work, kv_cache_tokens=kv_cache_tokens), revision, rollouts)
    except Exception as error:  # A config can be wrong in any way.
        raise TinsmithError(f"cannot plan for {model}: {type(error).__name__}: {error}") from None
    if as_json:
        print_json(made)
    else:
        click.echo(describe_plan(made))
    click.get_current_context().exit(0 if made["ranks"] else 1)
