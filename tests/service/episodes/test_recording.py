import asyncio
from types import SimpleNamespace

import pytest

from tinsmith.errors import InternalServerError
from tinsmith_service.api.openai.recording import Recording


def test_a_fault_of_the_service_that_nobody_foresaw_is_noted_too():
    noted = []

    async def note_failure(caller, error):
        noted.append(error)

    async def fail():
        core = SimpleNamespace(episodes=SimpleNamespace(note_failure=note_failure))
        async with Recording(SimpleNamespace(core=core, caller=None)).noting_failure():
            raise KeyError

    with pytest.raises(InternalServerError, match="KeyError") as raised:
        asyncio.run(fail())
    assert noted == [raised.value]
