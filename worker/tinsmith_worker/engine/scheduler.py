"""Continuous batching: which samples run in the next pass, and which tokens of each. No tensor code."""

from collections import Counter, deque
from collections.abc import Hashable

from .cached_attention import Span
from .config import Budgets
from .prefix_cache import PrefixCache
from .sequence import Sample

Lane = tuple[str, str]


class Scheduler:
    """Samples wait in lanes, one per tenant and weight version. The lane that runs least goes first.

    A preempted sample loses nothing: it keeps its tokens, and its KV slots stay cached until needed.
    """

    def __init__(self, budgets: Budgets, share_prefixes: bool) -> None:
        self._budgets, self._share = budgets, share_prefixes
        self.cache = PrefixCache(budgets.kv_cache_tokens)
        self.running: list[Sample] = []
        self._waiting: dict[Lane, deque[Sample]] = {}

    @property
    def busy(self) -> bool:
        return bool(self.running or self._waiting)

    def add(self, sample: Sample) -> None:
        self._waiting.setdefault(sample.lane, deque()).append(sample)

    def schedule(self) -> list[tuple[Sample, Span]]:
        """Reserve slots for one pass. The caller must run it, or call `reset`."""
        self._drop_ended_jobs()
        self._make_room_for_the_underserved()
        plan: list[tuple[Sample, Span]] = []
        budget = self._budgets.pass_tokens
        crowded = False
        # Only samples that are not in the plan may be preempted: others may count on planned slots.
        unplanned = deque(self._by_share())
        while unplanned:
            sample = unplanned.popleft()
            while (span := self._reserve(sample, budget)) is None:
                crowded = True
                victim = unplanned.pop() if unplanned else sample
                self._preempt(victim)
                if victim is sample:
                    break
            if span is not None:
                plan.append((sample, span))
                budget -= span.rows - 1
        while self._waiting and not crowded and budget > 0 and len(self.running) < self._budgets.max_sequences:
            if (admitted := self._admit(budget)) is None:
                break
            plan.append(admitted)
            budget -= admitted[1].rows - 1
        return plan

    def remove(self, sample: Sample, keep_cached: bool = True) -> None:
        assert sample.lease is not None
        self.running.remove(sample)
        self.cache.close(sample.lease, sample.tokens[: sample.computed if keep_cached and self._share else 0])
        sample.lease, sample.computed, sample.memo = None, 0, {}

    def forget(self, version: str) -> None:
        for namespace in self.cache.namespaces:
            if isinstance(namespace, tuple) and namespace[1] == version:
                self.cache.drop(namespace)

    def reset(self) -> None:
        """After a pass that did not finish, no cached slot can be trusted."""
        for sample in self.running[::-1]:
            self._preempt(sample)
        self.cache = PrefixCache(self.cache.capacity)

    def _admit(self, budget: int) -> tuple[Sample, Span] | None:
        lane = self._neediest(*self._shares())
        sample = self._waiting[lane][0]
        namespace: Hashable = lane if self._share else None
        sample.lease = lease = self.cache.open(namespace)
        self.cache.reuse(lease, sample.tokens[: sample.next_row])
        # Leave a slot for each running sample's next token, or the newcomer would be preempted at once.
        if len(sample.tokens) - len(lease) + len(self.running) > self.cache.available:
            self.cache.close(lease, sample.tokens[:0])
            sample.lease = None
            return None
        self._waiting[lane].popleft()
        if queue := self._waiting.pop(lane):
            self._waiting[lane] = queue  # To the back, so that equal lanes take turns.
        self.running.append(sample)
        span = self._reserve(sample, budget)
        assert span is not None
        return sample, span

    def _reserve(self, sample: Sample, budget: int) -> Span | None:
        """Slots for the sample's next tokens. One token is always within budget, so decoding never waits."""
        lease = sample.lease
        assert lease is not None
        self.cache.reuse(lease, sample.tokens[: sample.next_row])
        start = min(len(lease), sample.next_row)
        tokens = sample.tokens[: start + 1 + max(budget, 0)]
        # The prompt's last token stays private: each sample computes it to get its first logits.
        if not self.cache.extend(lease, tokens, share=len(sample.job.prompt) - 1 if self._share else 0):
            return None
        if sample.cached_tokens is None:
            sample.cached_tokens = start
        sample.computed = len(tokens)
        wanted = max(0, len(tokens) - sample.next_row)
        return Span(tokens, start, wanted, sample.job.adapter, lease.slots, lease.shared, sample.memo)

    def _preempt(self, sample: Sample) -> None:
        self.remove(sample)
        self._waiting.setdefault(sample.lane, deque()).appendleft(sample)

    def _shares(self) -> tuple[Counter[str], Counter[Lane]]:
        return Counter(s.job.tenant for s in self.running), Counter(s.lane for s in self.running)

    def _by_share(self) -> list[Sample]:
        """Running samples, ending with the newest of those who run the most."""
        tenants, lanes = self._shares()
        return sorted(self.running, key=lambda s: (tenants[s.job.tenant], lanes[s.lane]))

    def _neediest(self, tenants: Counter[str], lanes: Counter[Lane]) -> Lane:
        return min(self._waiting, key=lambda lane: (tenants[lane[0]], lanes[lane]))

    def _make_room_for_the_underserved(self) -> None:
        """When the batch or the cache is full, take places from whoever has more than their share."""
        if not self._waiting:
            return
        tenant, _ = lane = self._neediest(*self._shares())
        length = len(self._waiting[lane][0].tokens)
        while len(self.running) >= self._budgets.max_sequences or length + 2 * len(self.running) > self.cache.available:
            tenants, lanes = self._shares()
            rivals = [s for s in self._by_share() if tenants[s.job.tenant] > tenants[tenant] + 1] or [
                s for s in self._by_share() if s.job.tenant == tenant and lanes[s.lane] > lanes[lane] + 1
            ]
            if not rivals:
                return
            self._preempt(rivals[-1])

    def _drop_ended_jobs(self) -> None:
        for sample in [s for s in self.running if s.job.future.done()]:
            self.remove(sample)
        for lane, queue in list(self._waiting.items()):
            while queue and queue[0].job.future.done():
                queue.popleft()
            if not queue:
                del self._waiting[lane]
