"""The route that Prometheus scrapes."""

from aiohttp import web
from prometheus_client.exposition import choose_encoder

from engine.frontend.primary import PrimaryFrontend
from server.metrics.reading import read_metrics


class MetricsRoutes:
    def __init__(self, *frontends: PrimaryFrontend) -> None:
        self._frontends = frontends

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/metrics", self.scrape)]

    async def scrape(self, request: web.Request) -> web.Response:
        encode, media = choose_encoder(request.headers.get("Accept", ""))
        body = encode(await read_metrics(*self._frontends, vllm=True))
        return web.Response(body=body, headers={"Content-Type": media})
