"""Anthropic's Messages API, translated to and from a chat completion."""

from fastapi import FastAPI

from .routes import router


def install(app: FastAPI) -> None:
    app.include_router(router)
