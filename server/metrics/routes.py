"""The route that Prometheus scrapes."""

from aiohttp import web
from prometheus_client.exposition import choose_encoder

from engine.front import Front
from server.metrics.reading import read_metrics


class Metrics:
    def __init__(self, front: Front) -> None:
        self._front = front

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/metrics", self.scrape)]

    async def scrape(self, request: web.Request) -> web.Response:
        encode, media = choose_encoder(request.headers.get("Accept", ""))
        body = encode(await read_metrics(self._front))
        return web.Response(body=body, headers={"Content-Type": media})
