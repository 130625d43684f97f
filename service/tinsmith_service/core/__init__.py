"""Every rule of the service, once. Front ends pass in a caller and a proto message, and get one back."""

from tinsmith_store.store import Store

from .checkpoints import Checkpoints
from .housekeeping import Housekeeping, Retention
from .models import Models
from .operations import Operations
from .runs import Runs
from .sampling import Sampling
from .tenants import Caller, Tenants
from .workers import Wakeups, Workers

__all__ = ["Caller", "Core", "Retention", "Wakeups", "Workers"]


class Core:
    def __init__(self, store: Store, workers: Workers, wakeups: Wakeups, retention: Retention) -> None:
        self.tenants = Tenants(store)
        self.models = Models(store, workers)
        self.checkpoints = Checkpoints(store)
        self.runs = Runs(store, self.models, workers, wakeups)
        self.operations = Operations(store, self.models, workers, wakeups)
        self.sampling = Sampling(store, self.models, workers, retention.sampler_idle_seconds)
        self.housekeeping = Housekeeping(store, retention)
