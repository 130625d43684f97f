"""How many copies of an adapter a run holds, and that a stored state is whole although steps overwrite moments."""

import asyncio
import threading
import weakref
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.engines import decode_state, random_run, tiny_engine, tokens
from tinsmith.protocol.wire import pack_tensor
from tinsmith.v1 import operations_pb2 as pb
from tinsmith_store.tables import Kind, Operation, Status
from tinsmith_worker.capacity.estimate import PASS_COPIES, STATE_COPIES
from tinsmith_worker.engine.lora import state_format
from tinsmith_worker.engine_thread import EngineThread
from tinsmith_worker.runs.executor import Executor
from tinsmith_worker.runs.held_state import HeldState
from tinsmith_worker.runs.run_state import RunState
from tinsmith_worker.runs.write_behind import WriteBehind

BATCH, STEP = Kind.FORWARD_BACKWARD, Kind.OPTIM_STEP


class LiveBytes(TorchDispatchMode):
    """The peak size of all tensors that were made while it was on."""

    def __init__(self):
        super().__init__()
        self.sizes, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        given = {id(own.untyped_storage()) for own in tree_leaves((args, kwargs)) if torch.is_tensor(own)}
        result = operation(*args, **kwargs or {})
        for storage in (own.untyped_storage() for own in tree_leaves(result) if torch.is_tensor(own)):
            if id(storage) not in given:
                self.sizes[storage] = storage.nbytes()
                self.peak = max(self.peak, sum(self.sizes.values()))
        return result


def request(operation):
    if operation.kind == STEP:
        return pb.Operation(optim_step={"learning_rate": 1e-3, "beta2": 0.9, "eps": 1e-8, "grad_clip_norm": 1e-3})
    sequences = [tokens(6, seed) for seed in range(2)]
    inputs = [{"target_tokens": pack_tensor(own), "weights": pack_tensor(torch.ones(6).numpy())} for own in sequences]
    data = [{"model_input": own["target_tokens"], "loss_fn_inputs": own} for own in inputs]
    return pb.Operation(forward_backward={"data": data, "loss_fn": "cross_entropy"})


class Driven:
    """A run's executor and held state, on a lease that only records snapshots."""

    async def start(self, rank, mode=None):
        async def attempt(work):
            return work()

        self.thread, self.stored = EngineThread(), {}
        self.thread.engine, self.thread._loaded = tiny_engine("qwen3_moe", pass_tokens=6), True
        if mode:
            await self.thread.call(mode.__enter__)
        self.lease = mock.Mock(request=request, retry_on_outage=attempt, finish=mock.AsyncMock())
        self.lease.run.base_model = "tiny"
        self.lease.store_snapshot = lambda position, pieces: self.stored.update({position: b"".join(pieces)})
        self.held = HeldState(None, self.lease, self.thread, WriteBehind(self.lease, print), None)
        make = await self.thread.call(random_run, self.thread.engine, rank, expert_rank=rank)
        self.held.advance(0, RunState(make.state), 0)
        return self

    async def do(self, *kinds):
        executor = Executor(self.held, self.lease, self.thread, mock.Mock(), mock.Mock(), mock.Mock())
        for kind in kinds:
            await executor.execute([Operation(id="o", kind=kind, status=Status.PENDING)])
            self.held.advance(self.held.position + 1, executor.state, 0)
        self.lease.fail.assert_not_called()

    def tensors(self, position=None):
        state = self.held.state.train
        if position:
            state, _ = decode_state(self.stored[position], self.thread.engine.sites, torch.device("cpu"))
        return torch.stack([state.adapter.flat, state.exp_avg, state.exp_avg_sq])


def test_a_run_that_accumulates_and_steps_holds_as_many_copies_as_the_plan_counts():
    async def main():
        run = await Driven().start(1024, counter := LiveBytes())
        await run.do(BATCH, STEP, BATCH, BATCH, STEP)
        await run.thread.call(counter.__exit__, None, None, None)
        return counter.peak / run.held.state.train.adapter.flat.nbytes

    assert STATE_COPIES + PASS_COPIES == 5 <= asyncio.run(main()) < 5.3


@pytest.mark.parametrize("pieces_before", [0, 1, 6])
def test_a_snapshot_stays_as_it_was_while_steps_overtake_its_stream(pieces_before, monkeypatch):
    async def main():
        run, paused, resume = await Driven().start(4), threading.Event(), threading.Event()
        await run.do(BATCH, STEP)
        expected = run.tensors()
        monkeypatch.setattr(state_format, "PIECE_VALUES", expected.shape[1] // 3 + 1)

        def store(position, pieces):
            taken = [next(pieces) for _ in range(pieces_before)]
            paused.set()
            resume.wait(30)
            run.stored[position] = b"".join([*taken, *pieces])

        run.lease.store_snapshot = store
        run.held.snapshot()
        await asyncio.to_thread(paused.wait, 30)
        await run.do(BATCH, STEP)
        run.held.snapshot()  # This one waits behind the first.
        later = run.tensors()
        await run.do(BATCH, STEP)
        resume.set()
        await run.held.writes.flush()
        assert torch.equal(run.tensors(2), expected) and torch.equal(run.tensors(4), later)
        assert not (run.tensors() == expected).all(1).any()

    asyncio.run(main())


def test_a_step_that_is_cut_off_before_it_is_recorded_leaves_nothing_to_store():
    async def main():
        run = await Driven().start(4)
        await run.do(BATCH, STEP, BATCH)
        run.lease.finish.side_effect = asyncio.CancelledError
        with pytest.raises(asyncio.CancelledError):
            await run.do(STEP)
        await run.held.store()
        assert not run.stored

    asyncio.run(main())
