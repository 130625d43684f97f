"""Episodes: an agent's calls to a sampler, recorded token by token so that they can be trained on."""

from .episodes import Episodes

__all__ = ["Episodes"]
