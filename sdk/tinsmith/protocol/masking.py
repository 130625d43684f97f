"""Hides the secrets that can be recognized in a setting, a model's name or an error."""

import re

_URL = re.compile(r"(?P<scheme>\b[a-z][a-z0-9+.-]{0,15}://)(?:[^/\s]*@)?(?P<place>[^?#\s]*)(?:\?[^#\s]*)?", re.I)
_NAME = r"(?:api.?key|[_-]key|token|secret|password)"
_SECRET = re.compile(
    rf"""({_NAME}["']?\s*[=:]\s*|--[\w-]{{0,40}}(?:key|token|secret|password)\s+|Bearer\s+)("[^"]*"|'[^']*'|\S+)""",
    re.I,
)
"""As in an agent's command line, or in an environment's arguments."""


def without_secrets(text: str) -> str:
    """A URL loses its user, password and query, and a value after a name such as `API_KEY=` becomes `***`."""
    return _SECRET.sub(r"\1***", _URL.sub(r"\g<scheme>\g<place>", text))
