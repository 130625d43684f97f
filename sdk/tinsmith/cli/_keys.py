"""`tinsmith keys`."""

from datetime import UTC, datetime
from operator import attrgetter
from typing import get_args

import click

from ..types import ApiKey, Role
from ._clients import admin
from ._completion import key_ids
from ._values import duration, tenant_option
from .output import Columns, json_option, print_all, print_one, print_result


def _state(key: ApiKey) -> str:
    if key.revoked_at:
        return "revoked"
    return "expired" if key.expires_at and key.expires_at <= datetime.now(UTC) else "active"


COLUMNS: Columns[ApiKey] = {
    "id": attrgetter("key_id"),
    "tenant": attrgetter("tenant"),
    "role": lambda key: "operator" if key.operator else key.role,
    "state": _state,
    "created": attrgetter("created_at"),
    "expires": attrgetter("expires_at"),
    "name": attrgetter("name"),
}


@click.group()
def keys() -> None:
    """Manage API keys. For admins."""


@keys.command()
@click.option("--tenant", help="Whose key it is. Default: your tenant's. For an operator, a new name makes a tenant.")
@click.option("--role", type=click.Choice(get_args(Role)), default="member", show_default=True)
@click.option("--name", default="", help="A label for people.")
@click.option("--expires-in", type=duration, help="Such as 12h or 30d. Default: never.")
@json_option
def create(tenant: str | None, role: Role, name: str, expires_in: int | None, as_json: bool) -> None:
    """Make a key and print it. It is shown only this once."""
    made = admin().create_api_key(tenant, role=role, name=name, ttl_seconds=expires_in).result()
    if made.operator:
        click.echo("This is an operator's key, which manages every tenant. --tenant makes one tenant's key.", err=True)
    print_result(made, made.key, as_json)


@keys.command("list")
@tenant_option
@json_option
def list_keys(tenant: str | None, as_json: bool) -> None:
    """Show keys without their secrets, newest first."""
    print_all(admin().list_api_keys(tenant).result(), COLUMNS, as_json)


@keys.command()
@click.argument("key_id", shell_complete=key_ids)
@click.option("--in", "seconds", type=duration, default="0s", help="Such as 12h or 30d. Default: at once.")
@json_option
def expire(key_id: str, seconds: int, as_json: bool) -> None:
    """Set when a key stops working, in place of any earlier date."""
    print_one(admin().expire_api_key(key_id, seconds).result(), COLUMNS, as_json)


@keys.command()
@click.argument("key_id", shell_complete=key_ids)
@json_option
def revoke(key_id: str, as_json: bool) -> None:
    """Stop a key at once and for good. What it has queued still runs."""
    print_one(admin().revoke_api_key(key_id).result(), COLUMNS, as_json)
