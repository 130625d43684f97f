"""`tinsmith tenants`."""

from dataclasses import fields
from operator import attrgetter
from typing import Any

import click

from ..errors import NotFoundError
from ..protocol.amounts import NO_LIMIT
from ..protocol.wire import show
from ..types import Quotas, Tenant
from ._clients import admin
from ._values import limit
from .output import Columns, json_option, print_all, print_one

COLUMNS: Columns[Tenant] = {
    "name": attrgetter("name"),
    **{quota.name: attrgetter(f"quotas.{quota.name}") for quota in fields(Quotas)},
    "created": attrgetter("created_at"),
}


@click.group()
def tenants() -> None:
    """Manage tenants and their quotas."""


@tenants.command()
@click.argument("name")
@json_option
def create(name: str, as_json: bool) -> None:
    """Make a tenant, unless it exists. For operators."""
    print_one(admin().create_tenant(name).result(), COLUMNS, as_json)


@tenants.command("list")
@json_option
def list_tenants(as_json: bool) -> None:
    """Show your tenant and its quotas, or for an operator all of them."""
    print_all(admin().list_tenants().result(), COLUMNS, as_json)


@tenants.command()
@click.argument("name")
@click.option("--tokens-per-day", type=limit, help="Prefill, sampled and trained tokens, from midnight UTC.")
@click.option("--open-runs", type=limit, help="Runs that are neither deleted nor released.")
@click.option("--queued-tokens", type=limit, help="Tokens of operations and samples that have not ended.")
@click.option("--storage-bytes", type=limit, help="Bytes of checkpoints, samplers, snapshots, journals and logs.")
@click.option("--calls-per-second", type=limit, help="Calls and sample bundles.")
@json_option
def quota(name: str, as_json: bool, **given: Any) -> None:
    """Show a tenant's quotas. An operator can also change them.

    A LIMIT is an amount such as 8, 500k, 1.5M or 20GiB, or `none` to lift the quota.
    """
    limits = {quota: value for quota, value in given.items() if isinstance(value, int)}
    lift = [quota for quota, value in given.items() if value == NO_LIMIT]
    if limits or lift:
        tenant = admin().set_quotas(name, lift=lift, **limits).result()
    elif found := [tenant for tenant in admin().list_tenants().result() if tenant.name == name]:
        [tenant] = found
    else:
        raise NotFoundError(f"there is no tenant {show(name)}")
    print_one(tenant, COLUMNS, as_json)
