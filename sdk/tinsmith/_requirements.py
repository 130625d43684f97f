"""Says which extra to install, before an import error can."""

from importlib.util import find_spec

from .errors import TinsmithError

_SERVER = ("torch", "safetensors", "sqlalchemy", "alembic", "fastapi", "uvicorn", "grpc_health", "grpc_reflection")


def require_server() -> None:
    if missing := [name for name in _SERVER if find_spec(name) is None]:
        raise TinsmithError(
            f"running the service needs {', '.join(missing)}: install Tinsmith with its server extra, "
            "as in pip install '.[server]' from a checkout"
        )
