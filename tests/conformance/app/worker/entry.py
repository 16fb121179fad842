import json
from urllib.parse import unquote, urlsplit

from cases import journal, registry
from cases.alerts import ALERTS
from workers import Response

from flarestep import Registry, cloudflare
from flarestep.cloudflare.coordinator import _keeper, _shard_rows
from flarestep.core.sharing import _permits


class Routed:
    registry = registry

    def binding_for(self, workflow):
        return "SECOND" if workflow.startswith("second/") else "WORKFLOWS"


class Workflows(Routed, cloudflare.WorkflowEntrypoint):
    pass


class SecondWorkflows(Routed, cloudflare.WorkflowEntrypoint):
    registry = Registry(registry, **ALERTS)
    max_steps = 20
    blobs_binding = "NONE"


# These are too long for a test to wait.
_keeper._ERASE_AFTER = 100
_shard_rows.TRUSTED = 2000
_permits._LOOK_AT_HOLDERS = 500


class Coordinator(cloudflare.Coordinator):
    is_cut_off = False

    def cut_off(self):
        """Until it is next started, it can reach no run."""
        self.is_cut_off = True

    def _bindings_for(self, workflow):
        return [] if self.is_cut_off else super()._bindings_for(workflow)

    def count_tables(self):
        return len(self.ctx.storage.sql.exec("SELECT 1 FROM sqlite_master WHERE name LIKE 'flarestep%'").toArray())


class Default(Routed, cloudflare.DispatchEntrypoint):
    prefix = "/flows"

    async def fetch(self, request):
        """The dispatch routes are mounted under a prefix, beside routes of the Worker's own."""
        route, *parts = map(unquote, urlsplit(request.url).path.strip("/").split("/"))
        if (
            route not in ("journal", "start", "ask", "count_tables", "cut_off")
            or request.headers["authorization"] != f"Bearer {self.env.FLARESTEP_TOKEN}"
        ):
            return await super().fetch(request)
        if route == "ask":
            key, *message = json.loads(await request.text())
            return Response(await self.env.COORDINATOR.getByName(key).ask(key, *message))
        if route in ("count_tables", "cut_off"):
            return Response(str(await getattr(self.env.COORDINATOR.getByName(await request.json()), route)()))
        if route == "start":
            return Response((await self.client.dispatch(parts[0], await request.json())).id)
        if request.method == "POST":
            await journal.write(self.env, *parts)
        return Response(json.dumps(await journal.read(self.env, parts[0])))
