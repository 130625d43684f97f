"""A recipe's runs on the service, which count towards its tenant's quota until they are released."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

import tinsmith

from .peers import Peers

RETRY_SECONDS = 0.5


class OpenRuns:
    def __init__(self, service: tinsmith.ServiceClient, peers: Peers | None, say: Callable[[str], None]) -> None:
        self._rest, self._peers, self._say = service.create_rest_client(), peers, say
        self._releases: dict[str, Callable[[str], tinsmith.APIFuture[None]]] = {}
        self._turn = ExitStack()

    def open(self, create: Callable[[], tinsmith.TrainingClient], keep: bool = True) -> tinsmith.TrainingClient:
        """In a sweep, this waits for a place, and the other recipes wait to open theirs until `end_turn`."""
        if self._peers and not self._releases:
            self._turn.enter_context(self._peers.opening)
        try:
            trainer = self._when_there_is_room(create, self._peers) if self._peers else create()
        except tinsmith.QuotaExceededError as error:
            if "open_runs" not in error.message or not 0 < error.limit <= len(self._releases):
                raise
            # The service's advice is to wait, which a job would follow for days.
            message = f"the quota open_runs is {error.limit}, and this recipe needs more; ask an operator to raise it"
            raise tinsmith.QuotaExceededError(message, limit=error.limit) from None
        self._releases[trainer.model_id] = self._rest.release_training_run if keep else self._rest.delete_training_run
        return trainer

    def end_turn(self) -> None:
        self._turn.close()

    def release(self) -> None:
        """Frees their places, for a pipeline's next stage or a sweep's next run."""
        with self._turn:
            while self._releases:
                run_id, release = self._releases.popitem()
                with suppress(tinsmith.TinsmithError):
                    release(run_id).result(2)

    def _when_there_is_room(
        self, create: Callable[[], tinsmith.TrainingClient], peers: Peers
    ) -> tinsmith.TrainingClient:
        waited = False
        while not peers.interrupt.requested:
            try:
                return create()
            except tinsmith.QuotaExceededError as error:
                if "open_runs" not in error.message or len(self._releases) >= error.limit:
                    raise
                if not waited:
                    self._say(f"waiting for a place, since the quota open_runs is {error.limit}")
            waited = True
            time.sleep(RETRY_SECONDS)
        raise KeyboardInterrupt
