"""Opens the engine's answers before a replay sees them. To the replay, that only makes the engine a little slower."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable
from typing import Any

from flarestep.client.cloudflare._sealing import InstanceSeal
from flarestep.client.cloudflare._wording import is_cpu_limit
from flarestep.cloudflare._platform import platform
from flarestep.core.ports import Delivery
from flarestep.core.replay._logging import LOGGER
from flarestep.core.replay._services import Services
from flarestep.core.sealing._blobs import SealedBlobs
from flarestep.core.sealing._keyring import Keyring
from flarestep.core.values._sealed import KEYS_VARIABLE, MAX_SEALED_BYTES, is_sealed

_WITH_DATA = tuple('{["-0123456789')


class Opener(InstanceSeal):
    def __init__(self, keys: Keyring, instance_id: str) -> None:
        super().__init__(keys, instance_id)
        self._turn = asyncio.Lock()  # or a clear event could overtake one that is being opened

    def adapt(self, services: Services) -> Services:
        return dataclasses.replace(
            services,
            blobs=services.blobs and SealedBlobs(services.blobs, self._keys),
            is_encrypted=True,
            digest_key=self.digest_key,
            max_value_bytes=services.max_value_bytes if self.writes_clear else MAX_SEALED_BYTES,
        )

    async def record_from(self, answer: Awaitable[Any], step: str, fresh: Callable[[], str | None]) -> Any:
        """`fresh` gives what this execution has stored for the step, which needs no opening."""
        text = await answer
        return text if platform.is_nothing(text) or text == fresh() else await _surely(self.unpack, step, text)

    async def delivery_from(
        self, answer: Awaitable[Any], event_type: str, read: Callable[[Any], Delivery], is_news: bool
    ) -> Delivery | None:
        if platform.is_nothing(event := await answer):
            return None
        sent = (delivery := read(event)).event
        if is_news and not is_sealed(sent.json):
            self.warn_of_clear(f'event "{event_type}"', sent.json)
        async with self._turn:
            return delivery._replace(event=sent._replace(json=await _surely(self.open_event, event_type, *sent)))

    def warn_of_clear(self, what: str, json: str) -> None:
        if json.startswith(_WITH_DATA) and json != "{}" and self._keys.writing is not None:
            message = "The %s of instance %s was stored in clear. Give its sender %s, or send it through the Worker."
            LOGGER.warning(message, what, self._instance_id, KEYS_VARIABLE)


async def _surely(open_text: Callable[..., Awaitable[str]], *arguments: str) -> str:
    """An error here would pass for the engine's own, and fail the run."""
    while True:
        try:
            return await open_text(*arguments)
        except BaseException as error:
            if not is_cpu_limit(error):
                raise
