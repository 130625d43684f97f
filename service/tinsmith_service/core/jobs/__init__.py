"""Recipes that the service runs for a tenant. `Jobs` answers the API's calls, and `Queue` serves the runners."""

from .jobs import Jobs
from .leftovers import Leftovers
from .queue import Claim, LostJobError, Queue

__all__ = ["Claim", "Jobs", "Leftovers", "LostJobError", "Queue"]
