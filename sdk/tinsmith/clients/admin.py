"""Looking after tenants, keys, models and workers."""

import uuid
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Literal, TypeVar

from .._transport import decode
from .._transport.connection import Connection
from .._transport.encode import build
from .._transport.paging import read_all
from .._transport.retry import Retry
from ..errors import BadRequestError, NotFoundError
from ..futures import APIFuture
from ..protocol.wire import show
from ..types import ApiKey, AuditEvent, KeyUsage, ModelState, NewApiKey, Role, Tenant, Worker
from ..v1 import admin_pb2 as pb
from ..v1.common_pb2 import Page

T = TypeVar("T")

LOAD_SECONDS = 24 * 3600
"""The deadline of a call that waits for a model to be downloaded and loaded."""

_ROLES = {name: code for code, name in decode.ROLES.items()}


class AdminClient:
    """An admin key manages its own tenant. An admin key of the tenant `admin` is an operator's, and manages all.

    Lists are not paged. Without `tenant` they cover every tenant that the key may see.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._call, self._stub = connection.call, connection.stub

    def create_tenant(self, name: str) -> APIFuture[Tenant]:
        """Make a tenant, unless it exists. For operators."""
        return self._start(
            lambda: decode.tenant(self._call(self._stub.CreateTenant, build(pb.CreateTenantRequest, name=name)).tenant)
        )

    def list_tenants(self) -> APIFuture[list[Tenant]]:
        """List tenants by name, with their quotas. Any key sees its own tenant."""

        def fetch(page: Page) -> Sequence[pb.Tenant]:
            return self._call(self._stub.ListTenants, pb.ListTenantsRequest(page=page)).tenants

        return self._start(lambda: [*map(decode.tenant, read_all(fetch, lambda tenant: tenant.name))])

    def set_quotas(
        self,
        tenant: str,
        *,
        tokens_per_day: int | None = None,
        open_runs: int | None = None,
        queued_tokens: int | None = None,
        storage_bytes: int | None = None,
        calls_per_second: int | None = None,
        lift: Sequence[str] = (),
    ) -> APIFuture[Tenant]:
        """Set some `Quotas` and remove those named in `lift`. The others stay as they are. For operators."""

        def change() -> Tenant:
            quotas = build(
                pb.Quotas,
                tokens_per_day=tokens_per_day,
                open_runs=open_runs,
                queued_tokens=queued_tokens,
                storage_bytes=storage_bytes,
                calls_per_second=calls_per_second,
            )
            names = [lift] if isinstance(lift, str) else lift
            request = build(pb.SetQuotasRequest, tenant=_named(tenant), quotas=quotas, lift=names)
            return decode.tenant(self._call(self._stub.SetQuotas, request).tenant)

        return self._start(change)

    def create_api_key(
        self, tenant: str | None = None, *, role: Role = "member", name: str = "", ttl_seconds: int | None = None
    ) -> APIFuture[NewApiKey]:
        """Make a key. Its secret, `key`, is shown only this once.

        Args:
            tenant: Default: the caller's. An operator's call also makes the tenant if that is new.
            role: A `read-only` key lists and reads, a `member` also trains, samples and deletes, and an `admin`
                also manages keys and reads the audit log.
            name: A label for people.
            ttl_seconds: Default: it does not expire.
        """
        return self._start(lambda: create_key(self._connection, tenant, role, name, ttl_seconds))

    def list_api_keys(self, tenant: str | None = None) -> APIFuture[list[ApiKey]]:
        """List keys, newest first, including expired and revoked ones."""

        def fetch(page: Page) -> Sequence[pb.ApiKey]:
            request = build(pb.ListApiKeysRequest, tenant=_named(tenant), page=page)
            return self._call(self._stub.ListApiKeys, request).api_keys

        return self._start(lambda: [*map(decode.api_key, read_all(fetch, lambda key: key.id))])

    def expire_api_key(self, key_id: str, ttl_seconds: int = 0) -> APIFuture[ApiKey]:
        """Set when a key stops working, counted from now, in place of any earlier date."""

        def expire() -> ApiKey:
            if ttl_seconds is None:  # The caller may mean "never", but the service would read "at once".
                raise BadRequestError("ttl_seconds is None; it must be a number of seconds")
            request = build(pb.ExpireApiKeyRequest, key_id=key_id, ttl_seconds=ttl_seconds)
            return decode.api_key(self._call(self._stub.ExpireApiKey, request).api_key)

        return self._start(expire)

    def revoke_api_key(self, key_id: str) -> APIFuture[ApiKey]:
        """Disable a key at once and permanently. Work that it has queued still runs."""

        def revoke() -> ApiKey:
            request = build(pb.RevokeApiKeyRequest, key_id=key_id)
            return decode.api_key(self._call(self._stub.RevokeApiKey, request).api_key)

        return self._start(revoke)

    def get_usage(
        self, tenant: str | None = None, *, since: datetime | None = None, until: datetime | None = None
    ) -> APIFuture[list[KeyUsage]]:
        """The usage of each key that has any. Usage is stored by the hour; every hour overlapping the period counts."""

        def fetch() -> list[KeyUsage]:
            period = {"start_time": _moment("since", since), "end_time": _moment("until", until)}
            request = build(pb.GetUsageRequest, tenant=_named(tenant), **period)
            return [*map(decode.key_usage, self._call(self._stub.GetUsage, request).keys)]

        return self._start(fetch)

    def list_audit_events(self, tenant: str | None = None, *, limit: int | None = None) -> APIFuture[list[AuditEvent]]:
        """Who changed what, newest first. With `limit`, only that many."""

        def fetch(page: Page) -> Sequence[pb.AuditEvent]:
            request = build(pb.ListAuditEventsRequest, tenant=_named(tenant), page=page)
            return self._call(self._stub.ListAuditEvents, request).events

        def read() -> list[AuditEvent]:
            if limit is not None and not (isinstance(limit, int) and limit > 0):
                raise BadRequestError(f"limit is {show(limit)}; it must be a positive integer or None")
            events = read_all(fetch, lambda event: event.SerializeToString(deterministic=True), limit)
            return [*map(decode.audit_event, events)]

        return self._start(read)

    def list_models(self) -> APIFuture[list[ModelState]]:
        """The base models and how they stand. Only operators see those that are not on offer."""
        request = pb.ListModelStatesRequest()
        return self._start(lambda: [*map(_model_state, self._call(self._stub.ListModelStates, request).models)])

    def add_model(
        self,
        name: str,
        *,
        device: str | None = None,
        dtype: Literal["float32", "bfloat16"] | None = None,
        quantize: Literal["int8", "int4", "none"] | None = None,
        ranks: int | None = None,
        parallel: Literal["tensor", "data"] | None = None,
        tensor_ranks: int | None = None,
        base_weights: Literal["replicated", "sharded"] | None = None,
        pass_tokens: int | None = None,
        kv_cache_tokens: int | None = None,
        activation_mib: int | None = None,
        resident_runs: int | None = None,
        offload_mib: float | None = None,
        snapshot_seconds: float | None = None,
        revision: str | None = None,
        accept_base: str | None = None,
    ) -> APIFuture[ModelState]:
        """Have an embedded service serve another model, also after a restart. For operators.

        The future is done when the model is ready, or fails with the reason why it cannot be loaded. Each option is a
        flag of `tinsmith serve`, and one that is None takes the service's value.

        Args:
            name: A hub id, or the absolute path of a folder on the service's machine.
        """

        def add() -> ModelState:
            options = build(
                pb.ModelOptions,
                device=device,
                dtype=dtype,
                quantize=quantize,
                ranks=ranks,
                parallel=parallel,
                tensor_ranks=tensor_ranks,
                base_weights=base_weights,
                pass_tokens=pass_tokens,
                kv_cache_tokens=kv_cache_tokens,
                activation_mib=activation_mib,
                resident_runs=resident_runs,
                offload_mib=offload_mib,
                snapshot_seconds=snapshot_seconds,
                revision=revision,
                accept_base=accept_base,
            )
            request, connection = build(pb.AddModelRequest, name=name, options=options), self._connection
            added = connection.retrying(lambda: connection.call_once(self._stub.AddModel, request, LOAD_SECONDS))
            return _model_state(added.model)

        return self._start(add)

    def remove_model(self, name: str, *, force: bool = False) -> APIFuture[bool]:
        """Have an embedded service stop serving a model. Its runs and checkpoints are kept. For operators.

        The result says whether the service's `--model` names it, so that the next start would serve it again.

        Args:
            force: Remove it although it has open runs or samples. Calls that have not ended fail, and have no effect.
        """

        def remove() -> bool:
            request, retry = build(pb.RemoveModelRequest, name=name, force=force), Retry(self._connection)
            try:
                return self._call(self._stub.RemoveModel, request, retry).named_at_start
            except NotFoundError:
                if not retry.in_doubt:  # Otherwise an earlier attempt, whose reply was lost, removed it.
                    raise
                return False

        return self._start(remove)

    def list_workers(self) -> APIFuture[list[Worker]]:
        """For operators."""
        return self._start(
            lambda: [*map(decode.worker, self._call(self._stub.ListWorkers, pb.ListWorkersRequest()).workers)]
        )

    def drain_worker(self, worker_id: str) -> APIFuture[None]:
        """Tell a worker to hand its runs over, end its samples and exit. Does not wait for that. For operators."""

        def drain() -> None:
            self._call(self._stub.DrainWorker, build(pb.DrainWorkerRequest, worker_id=worker_id))

        return self._start(drain)

    def _start(self, work: Callable[[], T]) -> APIFuture[T]:
        return APIFuture(self._connection.start(work))


def create_key(
    connection: Connection, tenant: str | None, role: Role = "member", name: str = "", ttl_seconds: int | None = None
) -> NewApiKey:
    if not isinstance(role, str) or role not in _ROLES:
        raise BadRequestError(f"role is {show(role)}; it must be 'admin', 'member' or 'read-only'")
    fields = {"tenant": _named(tenant), "role": _ROLES[role], "name": name, "ttl_seconds": ttl_seconds}
    request = build(pb.CreateApiKeyRequest, request_id=uuid.uuid4().hex, **fields)
    response = connection.call(connection.stub.CreateApiKey, request)
    return NewApiKey(**vars(decode.api_key(response.api_key)), key=response.key)


def _model_state(model: pb.ModelState) -> ModelState:
    return ModelState(
        name=model.name,
        state=model.state,
        reason=model.reason or None,
        context_length=model.context_length or None,
        added=model.added,
        named_at_start=model.named_at_start,
        options={field.name: value for field, value in model.options.ListFields()},
    )


def _named(tenant: str | None) -> str | None:
    """Refuse an empty name, as from an unset variable: the service would read it as the caller's tenant, or all."""
    if tenant == "":
        raise BadRequestError("tenant is ''; it must be a tenant's name")
    return tenant


def _moment(field: str, time: datetime | None) -> datetime | None:
    if time is not None and not (isinstance(time, datetime) and time.tzinfo):
        raise BadRequestError(f"{field} is {show(time)}; it must be a datetime with a time zone")
    return time and time.astimezone(UTC)
