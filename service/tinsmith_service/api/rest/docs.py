"""/openapi.json, and /docs with Swagger UI served from its package, so that it needs no network."""

import json
from functools import cache
from importlib.metadata import version
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Response
from fastapi.openapi.utils import get_openapi
from fastapi.responses import HTMLResponse
from fastapi.staticfiles import StaticFiles

from ..rpcs import SECTIONS
from . import schemas
from .text import datum_schema

_ABOUT = """Train LoRA adapters and sample them. Send a key as `Authorization: Bearer tml-...`.

Training calls and samples wait for their outcome, by default for 30 seconds. After a 202, poll by the `id`."""
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>Tinsmith API</title>
<link rel="icon" href="data:,">
<link rel="stylesheet" href="docs/swagger-ui.css">
<div id="docs"></div>
<script src="docs/swagger-ui-bundle.js"></script>
<script>SwaggerUIBundle({url: "openapi.json", dom_id: "#docs", validatorUrl: null, deepLinking: true});</script>
</html>"""


def install(app: FastAPI) -> None:
    document = cache(lambda: json.dumps(_document(app)))

    @app.get("/openapi.json", include_in_schema=False)
    def openapi() -> Response:
        return Response(document(), media_type="application/json")

    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        return HTMLResponse(_PAGE)

    app.mount("/docs", StaticFiles(directory=str(files("fastapi_swagger") / "resources")))


def _document(app: FastAPI) -> dict[str, Any]:
    tags = [{"name": name} for name in SECTIONS]
    document = get_openapi(title=app.title, version=version("tinsmith"), routes=app.routes, tags=tags)
    failed = {"description": "It failed.", "content": {"application/json": {"schema": schemas.reference("Failure")}}}
    for path, operations in document["paths"].items():
        for operation in operations.values():
            operation["responses"].pop("422", None)  # FastAPI's own shape, which is never sent.
            if path.startswith("/v1/"):
                operation["responses"].setdefault("default", failed)
    known = document["components"]["schemas"] | _shapes()
    document["components"] = {
        "schemas": _used(document["paths"], known, {}),
        "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
    }
    document["info"]["description"], document["security"] = _ABOUT, [{"key": []}]
    return document


def _shapes() -> dict[str, schemas.Schema]:
    shapes = dict(schemas.of_all_messages()) | {"Datum": datum_schema()}
    text = {"type": "string", "description": "The tokens without special ones, if the model has a tokenizer."}
    shapes["SampledSequence"]["properties"]["text"] = text
    message = schemas.reference("ChatMessage") | {"description": "For `messages`: content, reasoning and tool calls."}
    shapes["SampledSequence"]["properties"]["message"] = message
    shapes["ChatMessage"]["properties"]["content"]["type"] = ["string", "array"]
    status = shapes["OperationStatus"]["properties"]
    id_ = {"type": "string", "description": "Of the operation or sample, if it was given one."}
    sample = {"id": id_, "waiting_for": status["waiting_for"], "result": schemas.reference("SampleResponse")}
    failure = {"id": id_, "error": schemas.reference("Error")}
    return shapes | {
        "SampleStatus": {"type": "object", "properties": sample, "required": ["id"]},
        "Failure": {"type": "object", "properties": failure, "required": ["error"]},
    }


def _used(value: object, known: dict[str, schemas.Schema], found: dict[str, schemas.Schema]) -> dict[str, Any]:
    if isinstance(value, dict) and "$ref" in value and (name := value["$ref"].rpartition("/")[2]) not in found:
        found[name] = known[name]
        _used(known[name], known, found)
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _used(child, known, found)
    return found
