"""OpenAI's API, for base models and checkpoints."""

from fastapi import FastAPI

from .routes import router


def install(app: FastAPI) -> None:
    app.include_router(router)
