"""Continuous batching: which samples run in the next pass, and which tokens of each. No tensor code."""

import math
from collections import Counter, deque
from collections.abc import Hashable, Iterable
from itertools import chain

import numpy as np

from ..attention.cached_attention import Span
from ..config import Budgets
from .prefix_cache import PrefixCache, SlotTable
from .sequence import Sample
from .side_caches import SideCache, States, Windows

Lane = tuple[str, str]
"""A tenant, and a weight version or the name of moving weights."""
Plan = list[tuple[Sample, Span]]

REWRITTEN_TOKENS = 8
"""The next turn may lack a prompt's last tokens: templates drop the `<think>` that opened a reply from the history."""
SHORT_PROMPT = 64
"""Up to this length, computing a prompt again is cheaper than holding a second state for it."""


class _Shares:
    """How many samples each tenant and each lane has running."""

    def __init__(self, lanes: Counter[Lane]) -> None:
        self.lanes, self.tenants = lanes.copy(), Counter[str]()
        for (tenant, _), count in self.lanes.items():
            self.tenants[tenant] += count

    def add(self, lane: Lane, count: int) -> None:
        self.tenants[lane[0]] += count
        self.lanes[lane] += count

    def of(self, lane: Lane) -> tuple[int, int]:
        return self.tenants[lane[0]], self.lanes[lane]

    def owes(self, rich: Lane, poor: Lane) -> bool:
        """Whether moving one place in the batch from lane `rich` to lane `poor` would be fairer."""
        level = 1 if rich[0] == poor[0] else 0
        return self.of(rich)[level] > self.of(poor)[level] + 1


def _likely_starts(slot_table: SlotTable, share: int) -> list[int]:
    """The job's other samples go on from the prompt's end, and other prompts from where they part with this one."""
    starts = [slot_table.last_fork, share]
    return [*starts, share - REWRITTEN_TOKENS] if share > SHORT_PROMPT else starts


class Scheduler:
    """Shares places in the batch and prefill tokens among tenants, and then among each tenant's lanes.

    A preempted sample loses nothing: it keeps its tokens, and its KV slots stay cached until others need them.
    A sample with unread rows is never preempted. It sits out a pass instead, by the end of which they have been read.
    """

    def __init__(self, budgets: Budgets, share_prefixes: bool, window: int = 0) -> None:
        self._share, self._window = share_prefixes, window
        self.running: list[Sample] = []
        self._lanes: Counter[Lane] = Counter()
        """How many samples each lane has running."""
        self._waiting: dict[Lane, deque[Sample]] = {}
        self._moving: set[Sample] = set()
        """The running samples whose weights may change."""
        self._job_ended = False
        """Any thread may set this. Asking each job's future at every step would take a lock for each."""
        self.resize(budgets)

    @property
    def busy(self) -> bool:
        return bool(self.running or self._waiting)

    @property
    def wanted_slots(self) -> int:
        """What a full batch of the present samples needs once each has its greatest length."""
        places, slots, prompts = self.budgets.max_sequences, 0, set()
        for sample in self._samples():
            job = sample.job
            # A sample that has not started stands for its later siblings too.
            count = min(places, 1 if sample.started or not job.options.max_tokens else job.count - sample.index)
            shared = len(job.prompt) - 1 if self._share else 0
            slots += count * (job.longest - shared) + (0 if job in prompts else shared)
            prompts.add(job)
            if not (places := places - count):
                break
        return slots

    @property
    def longest_sample(self) -> int:
        return max((sample.job.longest for sample in self._samples()), default=0)

    def add(self, sample: Sample) -> None:
        self._waiting.setdefault(sample.lane, deque()).append(sample)
        sample.job.future.add_done_callback(lambda _: setattr(self, "_job_ended", True))

    def schedule(self) -> Plan:
        """Reserve slots for one pass. The caller must run it, or call `reset`.

        A span may read slots that an earlier span of its lane fills.
        """
        if self._job_ended:
            self._job_ended = False
            for sample in [s for s in self.running if s.job.future.done()]:
                self.remove(sample)
        for lane in list(self._waiting):
            self._drop_ended(lane)
        for sample in self._moving:
            # A prompt's slots are shared, and must hold what the version that they are cached under computes.
            if sample.computed >= len(sample.job.prompt):
                sample.move_on()
        plan: Plan = []
        if self._make_room_for_the_underserved():
            others = self._continue_decoding(plan)
            quotas = self._prefill_quotas(others)
            if self._continue_running(others, plan, quotas):
                self._admit_waiting(plan, quotas)
        if len(self._lanes) > 1:  # Samples with the same adapter share its matmuls if they are side by side.
            plan.sort(key=lambda entry: entry[0].lane)
        return plan

    def remove(self, sample: Sample, keep_cached: bool = True) -> None:
        assert sample.slot_table is not None
        self.running.remove(sample)
        self._lanes[sample.lane] -= 1
        if not self._lanes[sample.lane]:
            del self._lanes[sample.lane]
        self._moving.discard(sample)
        # No later sample starts from superseded weights, and what two versions computed together belongs to neither.
        superseded = self._share and sample.slot_table.namespace != (sample.job.tenant, sample.job.weights.version)
        filled = sample.computed if keep_cached and self._share and not (superseded or sample.mixed) else 0
        for side in self.side_caches:
            side.close(sample.slot_table, filled)
        self.cache.close(sample.slot_table, sample.tokens[:filled])
        if superseded:
            self.cache.drop(sample.slot_table.namespace)
        sample.slot_table, sample.span, sample.computed, sample.memo, sample.held = None, None, 0, {}, None
        sample.mixed = False

    def forget(self, version: str) -> None:
        for namespace in self.cache.namespaces:
            if isinstance(namespace, tuple) and namespace[1] == version:
                self.cache.drop(namespace)

    def reset(self) -> None:
        """After a pass that did not finish, no cached slot can be trusted."""
        for sample in self.running[::-1]:
            self._preempt(sample)
        self.cache, self.side_caches = self._empty_caches(self._sizes)

    def resize(self, budgets: Budgets) -> None:
        """Start over with empty caches of these sizes."""
        self.budgets = self._sizes = budgets  # Budgets may shrink later, and the caches do not.
        self.reset()

    def _samples(self) -> Iterable[Sample]:
        return (sample for sample in chain(self.running, *self._waiting.values()) if not sample.job.future.done())

    def _empty_caches(self, budgets: Budgets) -> tuple[PrefixCache, list[SideCache]]:
        sides: list[SideCache] = []
        if budgets.window_slots:
            sides.append(Windows(self._window, budgets.window_slots, budgets.kv_cache_tokens, budgets.pass_tokens))
        if budgets.state_slots:
            sides.append(States(budgets.state_slots, budgets.kv_cache_tokens))
        return PrefixCache(budgets.kv_cache_tokens, [side.pool for side in sides]), sides

    def _continue_decoding(self, plan: Plan) -> list[Sample]:
        """Plan at once all samples that only add the token that they last drew, and return the others that need rows.

        This is a shortcut for `_reserve`, for passes in which nobody has to be preempted.
        """
        decoding, slot_tables, spans, others = [], [], [], []
        for sample in self.running:
            if sample.first_drawing_row < sample.computed == sample.next_row < sample.end_row:
                assert sample.slot_table is not None and sample.span is not None
                decoding.append(sample)
                slot_tables.append(sample.slot_table)
                spans.append(sample.span)
            elif sample.next_row < sample.end_row and sample.held is None:
                others.append(sample)
        prefill = min(self.budgets.pass_tokens, sum(len(sample.tokens) - sample.computed for sample in others))
        rows = len(decoding) + len(others) + prefill
        if rows > self.cache.available or not all(s.make_room_for_each(slot_tables, rows) for s in self.side_caches):
            return [sample for sample in self.running if sample.next_row < sample.end_row and sample.held is None]
        for sample, span, slots in zip(decoding, spans, self.cache.extend_each(slot_tables), strict=True):
            span.tokens, span.start, span.slots = sample.tokens, sample.computed, slots
            span.wanted = 1
            sample.computed += 1
        for side in self.side_caches:
            side.reserve_each(slot_tables, spans)
        plan += zip(decoding, spans, strict=True)
        return others

    def _prefill_quotas(self, running: list[Sample]) -> Counter[Lane]:
        lanes = {sample.lane for sample in running if sample.computed < len(sample.tokens) - 1}
        if len(self.running) < self.budgets.max_sequences:
            lanes.update(self._waiting)
        tenants = Counter(tenant for tenant, _ in lanes)
        budget = self.budgets.pass_tokens
        return Counter({lane: max(1, budget // (len(tenants) * tenants[lane[0]])) for lane in lanes})

    def _continue_running(self, samples: list[Sample], plan: Plan, quotas: Counter[Lane]) -> bool:
        """Plan these running samples, preempting some if the cache is full. Returns True if all were planned."""
        if not samples:
            return True
        shares, complete = _Shares(self._lanes), True
        # Only samples that are not in the plan may be preempted: others may count on planned slots.
        unplanned = deque(sorted(samples, key=lambda sample: shares.of(sample.lane)))
        while unplanned:
            if self._reserve(unplanned[0], plan, quotas):
                unplanned.popleft()
                continue
            if unplanned[-1].unread:
                return False
            self._preempt(unplanned.pop())
            complete = False
        return complete

    def _admit_waiting(self, plan: Plan, quotas: Counter[Lane]) -> None:
        if not self._waiting or len(self.running) >= self.budgets.max_sequences:
            return
        shares, limit = _Shares(self._lanes), self.budgets.max_sequences
        too_large: dict[Lane, Sample] = {}
        while len(self.running) < limit:
            lanes = [lane for lane in self._waiting if quotas[lane] > 0 and lane not in too_large]
            # Smaller samples may overtake one that does not fit, but only a limited number of times.
            if not lanes or any(sample.overtaken >= limit for sample in too_large.values()):
                return
            lane = min(lanes, key=shares.of)
            if self._admit(self._waiting[lane][0], plan, quotas):
                shares.add(lane, 1)
                for sample in too_large.values():
                    sample.overtaken += 1
            else:
                too_large[lane] = self._waiting[lane][0]

    def _admit(self, sample: Sample, plan: Plan, quotas: Counter[Lane]) -> bool:
        sample.move_on()
        namespace: Hashable = (sample.job.tenant, sample.version) if self._share else None
        slot_table = self.cache.open(namespace)
        self.cache.reuse(slot_table, sample.tokens[: sample.next_row])
        # Leave a slot for each running sample's next token, or the newcomer would be preempted at once.
        length, running = len(sample.tokens), len(self.running)
        if length - len(slot_table) + running > self.cache.available or any(
            side.lacking(length, running) > 0 for side in self.side_caches
        ):
            self.cache.close(slot_table, sample.tokens[:0])
            return False
        # Move the lane to the end, so that equal lanes take turns.
        queue = self._waiting[sample.lane] = self._waiting.pop(sample.lane)
        queue.popleft()
        if not sample.started and (sibling := sample.start(self._first_new_row(sample, slot_table))):
            queue.appendleft(sibling)
        self._drop_ended(sample.lane)
        sample.slot_table, sample.overtaken = slot_table, 0
        self.running.append(sample)
        if sample.job.moving:
            self._moving.add(sample)
        self._lanes[sample.lane] += 1
        reserved = self._reserve(sample, plan, quotas)
        assert reserved
        return True

    def _reserve(self, sample: Sample, plan: Plan, quotas: Counter[Lane]) -> bool:
        """Plan the sample's next tokens, or return False if there are no slots.

        The first token does not count against the prefill quota, so decoding never waits.
        """
        slot_table = sample.slot_table
        assert slot_table is not None
        self.cache.reuse(slot_table, sample.tokens[: sample.next_row])
        start = self._first_new_row(sample, slot_table)
        weight = self.budgets.row_weight(start)
        tokens = sample.tokens[: start + 1 + math.ceil(quotas[sample.lane] / weight)]
        if not all(side.make_room(slot_table, start, len(tokens)) for side in self.side_caches):
            return False
        # The prompt's last token stays private: each sample computes it to get its first logits.
        share = len(sample.job.prompt) - 1 if self._share else 0
        if not self.cache.extend(slot_table, tokens, share):
            return False
        sample.computed = len(tokens)
        wanted, slots = max(0, len(tokens) - sample.next_row), slot_table.slots[: len(tokens)]
        span = sample.span = Span(tokens, start, wanted, sample.adapter, slots, sample.memo)
        for side in self.side_caches:
            side.reserve(slot_table, span, _likely_starts(slot_table, share) if start < share else ())
        # Rounding leaves nothing of a quota that cut the span short, or the job's next sample would start beside it.
        quotas[sample.lane] = max(0, quotas[sample.lane] - math.ceil((span.rows - 1) * weight))
        plan.append((sample, span))
        return True

    def _first_new_row(self, sample: Sample, slot_table: SlotTable) -> int:
        """Where the sample goes on: as late as every kind of layer has what it needs of the tokens before."""
        cached = min(len(slot_table), sample.next_row)
        if cached <= sample.computed or not self.side_caches:
            return cached
        resumable = np.all([side.resumable(slot_table.slots[:cached]) for side in self.side_caches], axis=0)
        return int(np.flatnonzero(resumable).max(initial=sample.computed - 1)) + 1

    def _preempt(self, sample: Sample) -> None:
        self.remove(sample)
        self._waiting.setdefault(sample.lane, deque()).appendleft(sample)

    def _make_room_for_the_underserved(self) -> bool:
        """If the batch or the cache is full, preempt samples of lanes with more than their share.

        Nothing is preempted unless that makes enough room for the least-served waiting lane. Returns False if no
        pass may start, because the samples that must leave have unread rows.
        """
        if not self._waiting:
            return True
        shares = _Shares(self._lanes)
        lane = min(self._waiting, key=shares.of)
        staying, leaving = self.running[::-1], []
        length = len(self._waiting[lane][0].tokens)
        lacking, freed = length - self.cache.available, dict.fromkeys(self.side_caches, 0)
        while (
            len(staying) >= self.budgets.max_sequences
            or lacking + 2 * len(staying) > 0
            or any(side.lacking(length, 2 * len(staying)) > count for side, count in freed.items())
        ):
            owing = {other for other, count in shares.lanes.items() if count and shares.owes(other, lane)}
            if not owing:
                return True
            rivals = [sample for sample in staying if sample.lane in owing]
            leaving.append(rival := max(rivals, key=lambda sample: shares.of(sample.lane)))
            staying.remove(rival)
            shares.add(rival.lane, -1)
            assert rival.slot_table is not None
            lacking -= rival.slot_table.exclusive
            for side in freed:
                freed[side] += side.exclusive(rival.slot_table)
        if any(sample.unread for sample in leaving):
            return False
        for sample in leaving:
            self._preempt(sample)
        return True

    def _drop_ended(self, lane: Lane) -> None:
        """Remove cancelled or failed jobs from the front of a lane's queue."""
        queue = self._waiting[lane]
        while queue and queue[0].job.future.done():
            queue.popleft()
        if not queue:
            del self._waiting[lane]
