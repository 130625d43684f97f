import os
import random
import shutil
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import click

import tinsmith
from tests.chaos import checks
from tests.chaos.balancer import Balancer
from tests.chaos.faults import Faults
from tests.chaos.tenant import Tenant
from tests.support.clusters import Cluster
from tests.support.families import FAMILIES
from tests.support.models import save_tiny_model
from tests.support.replicas import replicated
from tinsmith_service.core.housekeeping import Housekeeping
from tinsmith_service.local.backing import Backing
from tinsmith_store.database.outage import STORAGE_ERRORS
from tinsmith_store.process.settings import Retention

LOGS = Path("build/chaos")
HANG_SECONDS = 120
# Half have quotas, so that reservations go through the faults too.
QUOTAS = [{}, {"queued_tokens": 20_000, "tokens_per_day": 10**12}] * 2


@click.command(context_settings={"show_default": True})
@click.option("--faults", "count", type=click.IntRange(1), default=114, help="There are 19 kinds, which take turns.")
@click.option("--seed", type=int, default=0, help="Fixes the faults' order and lengths. Timing still varies.")
@click.option("--family", type=click.Choice(FAMILIES), help="Train a tiny model of this family in place of a Llama.")
def main(count, seed, family):
    """Four tenants train on two APIs and two workers through many faults. Logs go to build/chaos."""
    for name in [name for name in os.environ if name.startswith(("TINSMITH_", "AWS_"))]:
        del os.environ[name]
    shutil.rmtree(LOGS, ignore_errors=True)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        single = stack.enter_context(Backing(folder))
        single.postgres.stop()
        single.redis.stop()
        backing = stack.enter_context(replicated(single))
        save = FAMILIES[family].save if family else partial(save_tiny_model, "llama", hidden_size=48)
        model = save(folder / "model")
        settings = {"apis": 2, "workers": 2, "beat": True, "lease_seconds": 3, "run_idle_seconds": 10}
        cluster = stack.enter_context(Cluster(backing, model, LOGS.resolve(), "--snapshot-seconds=0.1", **settings))
        run(cluster, count, random.Random(seed))


def run(cluster, count, chance):
    with cluster.client() as client:
        expected = [Tenant(client, cluster.model, seed).episode() for seed in range(len(QUOTAS))]
    balancer, tenants = Balancer(cluster.apis), []
    for seed, quotas in enumerate(QUOTAS):
        client = tinsmith.ServiceClient(base_url=balancer.url, api_key=cluster.new_key(f"tenant-{seed}", **quotas))
        tenants.append(Tenant(client, cluster.model, seed, pause=0.1))
        tenants[-1].start()
    threading.Thread(target=keep_house_eagerly, args=(cluster.store,), daemon=True).start()

    faults, started = Faults(cluster, balancer, chance), time.monotonic()
    schedule, slowest = faults.schedule(count), wait_for_progress(tenants)
    for number, name in enumerate(schedule, 1):
        time.sleep(chance.uniform(0, 0.5))
        faults.kinds[name]()
        seconds = wait_for_progress(tenants)
        slowest = max(slowest, seconds)
        click.echo(f"{number:4} {name}: all tenants were stepping {seconds:.1f} s later")
    for tenant in tenants:
        tenant.stopping = True
    while any(tenant.is_alive() for tenant in tenants):
        wait_for_progress(tenants)
    wait_for_progress(tenants)

    cluster.store.db.engine.dispose()
    trainings, operations = checks.same_bits(tenants, expected), checks.journalled_once(cluster.store, tenants)
    tokens, blobs = checks.counted_once(tenants), checks.blobs_whole(cluster.store)
    checks.no_tracebacks(cluster.home)
    click.echo(
        f"\n{count} faults of {len(Counter(schedule))} kinds in {(time.monotonic() - started) / 60:.1f} minutes, "
        f"with {faults.overlaps} more workers killed during outages. The slowest recovery took {slowest:.1f} s.\n"
        f"{trainings} trainings of 20 steps, and their samples, had the bits of undisturbed ones.\n"
        f"{operations} operations and {tokens} tokens each counted once, and {blobs} blobs are whole."
    )
    for tenant in tenants:
        tenant.client.close()


def wait_for_progress(tenants):
    """Two steps each, so that one was begun after the fault. Returns the seconds that took."""
    started, goals = time.monotonic(), {tenant: tenant.steps + 2 for tenant in tenants}
    while True:
        behind = [tenant for tenant, goal in goals.items() if tenant.is_alive() and tenant.steps < goal]
        if error := next((tenant.error for tenant in tenants if tenant.error), None):
            raise error
        if not behind:
            return time.monotonic() - started
        assert time.monotonic() - started < HANG_SECONDS, f"futures hang: {[tenant.waiting for tenant in behind]}"
        time.sleep(0.02)


def keep_house_eagerly(store):
    """Beside beat, with a grace so short that blobs are deleted during the run."""
    housekeeping = Housekeeping(store, Retention(blob_grace_seconds=45))
    while True:
        time.sleep(10)
        with suppress(*STORAGE_ERRORS):
            housekeeping.sweep()


if __name__ == "__main__":
    main(prog_name="python -m tests.chaos")
