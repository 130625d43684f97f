"""REST routes that map to one RPC each. The URL and the body fill the RPC's request, and its response is the reply."""

import re
import secrets
from typing import Any

from fastapi import Response
from google.protobuf.message_factory import GetMessageClass

from tinsmith.protocol.wire import CheckpointPath
from tinsmith.v1.checkpoints_pb2 import CreateDownloadLinksResponse
from tinsmith.v1.common_pb2 import Page
from tinsmith.v1.episodes_pb2 import OpenEpisodeResponse
from tinsmith.v1.service_pb2 import DESCRIPTOR

from ...core.common import in_thread_if_large
from ..downloads import absolute
from ..rpcs import CHECKPOINT, RPCS, SECTIONS
from ..web import RequestContext
from . import plain, schemas
from .routing import Route, idempotency_key, json_object, new_router, query_value, respond

router = new_router()


def _serve(name: str, line: str, tag: str) -> None:
    method = DESCRIPTOR.services_by_name["TinsmithService"].methods_by_name[name]
    takes_key, names_checkpoint = "request_id" in method.input_type.fields_by_name, CHECKPOINT in line
    elsewhere = (["path"] if names_checkpoint else re.findall(r"{(\w+)}", line)) + ["request_id"] * takes_key
    body: schemas.Schema | None = schemas.of_message(method.input_type, without=elsewhere)
    query: dict[str, schemas.Schema] = {}
    if body and line.startswith(("GET", "DELETE")):
        query, body = body["properties"], None
        if query.pop("page", None):
            query |= schemas.of_message(Page.DESCRIPTOR)["properties"]

    async def handle(context: RequestContext) -> Response:
        sent = await context.request.body()
        fields = await json_object(sent, refusing=elsewhere) | _query_fields(context, query)
        url = context.request.path_params
        fields |= {"path": str(CheckpointPath(**url))} if names_checkpoint else url
        if takes_key:
            fields["request_id"] = idempotency_key(context.request) or secrets.token_hex(16)
        request = await in_thread_if_large(
            len(sent), lambda: plain.Reader().fill(GetMessageClass(method.input_type)(), fields)
        )
        work = context.call(name, request)
        response = await (context.wait(work) if name == "WaitOperations" else work)
        if isinstance(response, CreateDownloadLinksResponse):
            response.links.update({file: absolute(context.request, link) for file, link in response.links.items()})
        if isinstance(response, OpenEpisodeResponse):
            response.base_url = response.base_url or absolute(context.request, "/v1")
        return await respond(response)

    about, reply = schemas.comments()[name], method.output_type.name
    Route(router, line, name, tag, about, reply, body, query, takes_key, limits=RPCS[name].limits)(handle)


def _query_fields(context: RequestContext, query: dict[str, schemas.Schema]) -> dict[str, Any]:
    fields = {name: query_value(text, query[name]) for name, text in context.request.query_params.items()}
    page = {name: fields.pop(name) for name in Page.DESCRIPTOR.fields_by_name if name in fields}
    return fields | {"page": page} if page else fields


for _tag, _section in SECTIONS.items():
    for _name, _rpc in _section.items():
        if _rpc.route:
            _serve(_name, _rpc.route, _tag)
