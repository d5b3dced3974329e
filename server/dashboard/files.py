"""Serving the page's files."""

from importlib import resources

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

_MEDIA = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # the browser refuses to parse any string as HTML
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def serve_dashboard() -> Middleware:
    """Add this before the guards. It answers for exactly these files, which hold no data."""
    files = {
        f"/ui/{file.name}": (file.read_bytes(), media)
        for file in (resources.files("server.dashboard") / "static").iterdir()
        if (media := _MEDIA.get(file.name.rpartition(".")[2]))
    }
    files["/ui"] = files.pop("/ui/index.html")

    @web.middleware
    async def serve(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method in ("GET", "HEAD"):
            if request.path == "/ui/":  # links are relative, so that a proxy may add a prefix
                raise web.HTTPFound("../ui")
            if request.path == "/" and "text/html" in request.headers.get("Accept", ""):
                raise web.HTTPFound("ui")  # a browser; to others, this is TGI's health check
            if request.path in files:
                body, media = files[request.path]
                return web.Response(
                    body=body, content_type=media, charset="utf-8", headers=_HEADERS
                )
        return await handler(request)

    return serve
