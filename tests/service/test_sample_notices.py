import asyncio
from unittest import mock

from tinsmith.v1 import service_pb2 as pb
from tinsmith_service.api import sample_stream


def test_a_quiet_stream_gives_fewer_notices_until_its_next_request(monkeypatch):
    async def start(caller, requests):
        return [mock.Mock(outcome=asyncio.Future(), sampler_id=each.sampler_id, crowded_out=False) for each in requests]

    async def main():
        async def bundles():
            while True:
                yield await requests.get()

        async def ask(id_, sampler_id):
            requests.put_nowait(pb.SampleStreamRequest(requests={id_: {"sampler_id": sampler_id}}))
            while sampler_id not in pb.SampleStreamResponse.FromString(await notices.get()).waiting_for:
                pass

        requests, notices = asyncio.Queue(), asyncio.Queue()
        running = asyncio.create_task(sample_stream.SampleStream(core, mock.AsyncMock()).run(bundles(), notices.put))
        await ask(1, "first")
        clock.monotonic.return_value = 10**6
        await asyncio.sleep(0.1)
        assert notices.qsize() == 1  # The one that was already due.
        await ask(2, "second")
        running.cancel()

    core = mock.Mock(access=mock.AsyncMock(), **{"sampling.start": start, "sampling.waiting_for.return_value": "it"})
    monkeypatch.setattr(sample_stream, "time", clock := mock.Mock(**{"monotonic.return_value": 0}))
    monkeypatch.setattr(sample_stream, "NOTICE_SECONDS", 0.005)
    monkeypatch.setattr(sample_stream, "LONGEST_NOTICE_SECONDS", 3600)
    asyncio.run(asyncio.wait_for(main(), 30))
