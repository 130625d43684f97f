"""Doctor checks for how a model is computed: whether it is on the fast path, and with which kernels."""

from collections import defaultdict
from collections.abc import Iterator

import tinsmith
from tinsmith.types import WorkerEngine
from tinsmith_store.process.settings import DoctorSettings

from .finding import Finding
from .service import PATIENCE_SECONDS

_OR_LOAD = "or give --model and --load"
_SMALL_CACHE_TOKENS = 1024


def of_workers() -> Iterator[Finding]:
    """What the running service's workers report."""
    try:
        with tinsmith.ServiceClient(retry_seconds=PATIENCE_SECONDS) as service:
            workers = service.create_admin_client().list_workers().result()
    except tinsmith.TinsmithError as error:
        fix = f"set TINSMITH_API_KEY to an operator's key, {_OR_LOAD}"
        yield Finding("kernels", "skipped", f"cannot list the workers: {error}", fix)
        return
    for worker in workers:
        name = f"{worker.base_model} on worker {worker.worker_id}"
        if worker.engine and worker.load:
            yield from _findings(name, worker.load.device, worker.engine)
        else:
            yield Finding("kernels", "skipped", f"{name} has not reported its kernels", f"try again soon, {_OR_LOAD}")


def of_loaded(name: str, settings: DoctorSettings) -> Iterator[Finding]:
    """Load a model as a worker of one rank would."""
    import gc

    from ..capacity.layout import RankLayout
    from ..capacity.refusal import require_fit
    from ..engine import Engine, EngineConfig
    from ..engine_status import describe_engine

    gc.collect()  # An engine has cycles, and the one before still holds its weights.
    config = EngineConfig(
        settings.device, settings.dtype, kv_cache_tokens=_SMALL_CACHE_TOKENS, quantize=settings.quantize
    )
    try:
        require_fit(name, config, RankLayout())
        engine = describe_engine(Engine.load(name, config))
    except Exception as error:  # Model code, a driver or the hub can fail in any way.
        fix = "if it needs several ranks, or a worker has the device, run doctor against the service without --load"
        yield Finding("path", "failed", f"cannot load {name}: {type(error).__name__}: {_line(str(error))}", fix)
    else:
        yield from _findings(name, str(config.pick_device()), engine)


def _findings(name: str, device: str, engine: WorkerEngine) -> Iterator[Finding]:
    subject = f"{name} ({device}, {engine.dtype})"
    if engine.fallback_reason:
        yield Finding("path", "off", f"{subject} is on the slow, plain path: {_line(engine.fallback_reason)}")
    else:
        yield Finding("path", "ok", f"{subject} is on the fast path")
    if engine.kernels_on:
        yield Finding("kernels", "ok", ", ".join(engine.kernels_on))
    by_reason = defaultdict(list)
    for kernel, reason in engine.kernels_off.items():
        by_reason[_line(reason)].append(kernel)
    for reason, kernels in by_reason.items():
        yield Finding("kernels", "off", f"{', '.join(kernels)}: {reason}")


def _line(text: str) -> str:
    """A compiler's message can fill a screen, and ends with what went wrong."""
    first, *rest = text.strip().splitlines() or [""]
    return f"{first} ... {rest[-1].strip()}" if rest else first
