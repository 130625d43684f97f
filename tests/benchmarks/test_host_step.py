import pytest

pytest.importorskip("triton")

from benchmarks import host_step
from tinsmith_worker.engine.kernels.cuda import graphs, resident_slots


@pytest.mark.parametrize("cache", host_step.CACHES)
def test_a_steady_step_sends_the_device_as_much_at_any_context(cache, monkeypatch):
    sent = []

    def overwrite(buffer, arrays, stock=graphs.overwrite):
        sent[-1] += sum(array.size for array in arrays)
        return stock(buffer, arrays)

    def count(step, steps):
        sent.append(0)
        with monkeypatch.context() as patch:
            for module in (graphs, resident_slots):
                patch.setattr(module, "overwrite", overwrite)
            for _ in range(steps):
                step()

    monkeypatch.setattr(host_step, "_mean_ms", count)
    for context in (20, 2000):
        host_step.step_ms(cache, 4, context, 10)
    assert sent[0] == sent[1] > 0
