"""A Worker whose keys a test can replace. That takes effect in each run's next execution, as a deploy would."""

import json
from urllib.parse import urlsplit

from cards import calls, registry
from workers import Response

from flarestep import AsyncClient, cloudflare

replaced = {}


class Secrets:
    def __init__(self, env):
        self._env = env

    def __getattr__(self, name):
        return replaced[name] if name in replaced else getattr(self._env, name)


class WithSecrets:
    registry = registry

    def __init__(self, ctx, env):
        super().__init__(ctx, env)
        self.env = Secrets(self.env)


class Workflows(WithSecrets, cloudflare.WorkflowEntrypoint):
    pass


class Coordinator(cloudflare.Coordinator):
    pass


class Default(WithSecrets, cloudflare.DispatchEntrypoint):
    async def fetch(self, request):
        match urlsplit(request.url).path:
            case "/secrets":
                replaced.clear()
                replaced.update(json.loads(await request.text()))
                return Response("")
            case "/calls":
                return Response(json.dumps(calls))
            case "/by-binding":
                client = AsyncClient(cloudflare.BindingAdapter(self.env.WORKFLOWS))
                return Response((await client.dispatch("echo", await request.text())).id)
        return await super().fetch(request)
