"""What differs between Linux, macOS and Windows. The SDK runs on all three, and the servers only on Linux."""

import sys

from ..errors import TinsmithError

IS_LINUX = sys.platform == "linux"


def require_linux(what: str) -> None:
    if not IS_LINUX:
        raise TinsmithError(f"{what} needs Linux; run the service there, and set TINSMITH_URL here to reach it")
