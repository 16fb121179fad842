import workers
from faults_app import Witness, registry, use

from flarestep import cloudflare


class HttpWitness(Witness):  # type: ignore[misc]  # only in the Worker is its module at the top level
    async def say(self, *words: object) -> None:
        await workers.fetch(workers.env.WITNESS_URL, method="POST", body=" ".join(map(str, words)))

    async def has_fired(self, run: str, step: str) -> bool:
        return bool((await workers.fetch(f"{workers.env.WITNESS_URL}/{run}/{step}")).status == 200)

    async def release(self) -> str:
        return str(await (await workers.fetch(f"{workers.env.WITNESS_URL}/release")).text())


use(HttpWitness())


class Workflows(cloudflare.WorkflowEntrypoint):
    registry = registry


class Coordinator(cloudflare.Coordinator):
    pass


class Default(cloudflare.DispatchEntrypoint):
    registry = registry
