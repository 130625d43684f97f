"""The dashboard: pages that are rendered here, from the same core as every other front end.

A page stays live by fetching itself again (static/live.js), so the browser keeps no state of its own beside it. What a
page shows is in its address (static/address.js), and the server renders every field's value. A field is edited while it
differs from that value (static/fields.js), and only then does a refresh leave it alone (static/morph.js). Forms are
posted by script (static/forms.js), so that a refusal leaves what was typed in place.
"""

from fastapi import FastAPI

from . import admin, assets, compare, curves, jobs, overview, playground, rollouts, runs, sign_in
from .routing import not_found

PARTS = (sign_in, overview, runs, compare, curves, rollouts, jobs, playground, *admin.PARTS)


def install(app: FastAPI) -> None:
    for part in PARTS:
        app.include_router(part.router, include_in_schema=False)
    assets.install(app)
    app.add_exception_handler(404, not_found)
