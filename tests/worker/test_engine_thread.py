import asyncio

from tests.support.engines import tokens
from tinsmith_worker import engine_thread
from tinsmith_worker.engine import Engine, EngineConfig, SampleJob, SamplingOptions


def test_jobs_that_trickle_in_start_in_one_pass(model, monkeypatch):
    async def main():
        thread = engine_thread.EngineThread()
        await thread.load(lambda: Engine.load(model, EngineConfig(device="cpu")))
        options = SamplingOptions(max_tokens=1)
        await thread.submit(SampleJob(tokens(5), 1, options))
        monkeypatch.setattr(engine_thread, "QUIET_SHARE", 1e6)
        monkeypatch.setattr(engine_thread, "MAX_QUIET_SECONDS", 1)
        passes, step = [], thread.engine.step
        monkeypatch.setattr(thread.engine, "step", lambda: passes.append(step()))
        results = []
        for seed in range(4):
            results.append(thread.submit(SampleJob(tokens(5, seed), 1, options)))
            await thread.call(int)  # The engine has the job now.
        await asyncio.gather(*results)
        return await thread.call(len, passes)

    assert asyncio.run(main()) == 1
