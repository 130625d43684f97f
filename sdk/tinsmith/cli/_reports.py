"""`tinsmith usage` and `tinsmith audit`."""

from dataclasses import fields
from datetime import datetime
from operator import attrgetter

import click

from ..types import AuditEvent, KeyUsage
from ._clients import admin
from ._values import moment, tenant_option
from .output import Columns, json_option, print_all

USAGE: Columns[KeyUsage] = {field.name: attrgetter(field.name) for field in fields(KeyUsage)}
AUDIT: Columns[AuditEvent] = {
    "time": attrgetter("time"),
    "tenant": attrgetter("tenant"),
    "by": lambda event: event.key_id or "service",
    "by_name": lambda event: event.key_name or ("an operator" if event.by_operator else None),
    "action": attrgetter("action"),
    "target": attrgetter("target"),
    "target_name": attrgetter("target_name"),
    "details": lambda event: ", ".join(f"{name}={value}" for name, value in event.details.items()),
}


@click.command()
@tenant_option
@click.option("--since", type=moment, help="A time in UTC such as 2026-01-31, or an age such as 7d. Default: ever.")
@click.option("--until", type=moment, help="The same. Default: now.")
@json_option
def usage(tenant: str | None, since: datetime | None, until: datetime | None, as_json: bool) -> None:
    """Show the tokens and storage that each key has used.

    Tokens are kept by the hour, and each hour that overlaps the period counts. Stored bytes are as of now.
    """
    print_all(admin().get_usage(tenant, since=since, until=until).result(), USAGE, as_json)


@click.command()
@tenant_option
@click.option("--limit", type=click.IntRange(1), help="Only this many of the newest. Default: all.")
@json_option
def audit(tenant: str | None, limit: int | None, as_json: bool) -> None:
    """Show who changed what, newest first. For admins."""
    print_all(admin().list_audit_events(tenant, limit=limit).result(), AUDIT, as_json)
