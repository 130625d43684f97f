"""The service's rules, shared by all front ends.

A front end passes in a `Caller` and, for an API call, the request's proto message.
"""

from tinsmith_store.process.settings import IdleSettings, ListenSettings
from tinsmith_store.store import Store

from .catalog.checkpoints import Checkpoints
from .catalog.models import Models
from .deployment import CallCounter, ModelHost, Peers, Workers
from .episodes import Episodes
from .exchange import Exchange
from .fleet import Fleet
from .hosting import Hosting
from .jobs import Jobs, Leftovers
from .sampling.held_samples import HeldSamples
from .sampling.playground import Playground
from .sampling.requests import Sampling
from .sampling.samplers import Samplers
from .tenancy.access import Access, Caller
from .tenancy.audit import Audit
from .tenancy.keys import Keys
from .tenancy.sign_ins import SignIns
from .tenancy.tenants import Tenants
from .tenancy.usage import UsageReports
from .text import Texts
from .training.logs import Logs, RolloutGroups
from .training.operations import Operations
from .training.runs import Runs
from .training.sessions import Sessions
from .training.wakeups import Wakeups
from .watch.curves import Curves
from .watch.failures import Failures
from .watch.overview import Overview
from .watch.timelines import Timelines
from .watch.vitals import Vitals

__all__ = ["Caller", "Core", "Wakeups", "Workers"]


class Core:
    def __init__(
        self,
        store: Store,
        workers: Workers,
        wakeups: Wakeups,
        calls: CallCounter,
        idle: IdleSettings,
        peers: Peers | None = None,
        sample_mib: int = ListenSettings.sample_mib,
        host: ModelHost | None = None,
    ) -> None:
        db = store.db
        self.access = Access(db, calls)
        self.sign_ins = SignIns(db, self.access)
        self.tenants = Tenants(db)
        self.keys = Keys(db)
        self.usage = UsageReports(db)
        self.audit = Audit(db)
        self.models = Models(store, workers)
        self.texts = Texts(store, self.models)
        self.checkpoints = Checkpoints(db)
        self.logs = Logs(db)
        self.rollout_groups = RolloutGroups(db)
        self.exchange = Exchange(store, self.models, self.texts, self.access)
        self.runs = Runs(db, self.models, self.texts, workers, idle)
        self.operations = Operations(store, self.models, workers, wakeups, idle)
        self.samplers = Samplers(db, self.models, idle)
        self.sampling = Sampling(db, self.samplers, workers, idle, sample_mib << 20)
        self.episodes = Episodes(db, self.samplers, self.texts)
        self.sessions = Sessions(db, self.runs, self.samplers)
        self.held_samples = HeldSamples(self.sampling, peers)
        self.playground = Playground(db, self.access, self.models, self.texts, self.samplers, self.sampling)
        self.leftovers = Leftovers(db, self.runs, self.operations, self.checkpoints)
        self.jobs = Jobs(store, self.models, workers, self.leftovers)
        self.fleet = Fleet(db, workers)
        self.hosting = Hosting(db, workers, self.sampling, host)
        self.timelines = Timelines(db)
        self.curves = Curves(db)
        self.failures = Failures(db)
        self.overview = Overview(db, self.models, workers, self.sampling.long)
        self.vitals = Vitals(db, workers, self.sampling)
