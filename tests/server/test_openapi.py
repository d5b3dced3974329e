"""The OpenAPI document, against the application that it describes."""

import re

import jsonschema
import pytest
from aiohttp.test_utils import TestClient, TestServer

from server.app import create_app
from server.config import ServerConfig
from tests.support.http import Stopped

KEYS = {"apiKey": "user", "adminKey": "admin"}


@pytest.fixture
async def http():
    """No request here gets as far as the engine."""
    app = create_app(Stopped(), ServerConfig(api_key="user", admin_key="admin"), "m")
    async with TestClient(TestServer(app)) as opened:
        yield opened


@pytest.fixture
async def document(http):
    return await (await http.get("/openapi.json", headers=bearer("user"))).json()


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def operations(document):
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            yield method.upper(), path, operation


def fits(document, part, value):
    schema = part["content"]["application/json"]["schema"] | {"components": document["components"]}
    return jsonschema.Draft202012Validator(schema).is_valid(value)


async def test_every_route_is_described(http, document):
    routes = {(route.method, route.resource.canonical) for route in http.app.router.routes()}
    described = {(method, path) for method, path, _ in operations(document)}
    assert described == {route for route in routes if route[0] != "HEAD"}


async def test_the_schemas_are_sound_and_complete(document):
    schemas = document["components"]["schemas"]
    jsonschema.Draft202012Validator.check_schema({"$defs": schemas})
    assert set(re.findall(r"#/components/schemas/([^']+)", str(document))) == set(schemas)
    assert all(re.fullmatch(r"[\w.-]+", name) for name in schemas)


@pytest.mark.parametrize(
    ("path", "good", "bad"),
    [
        ("/v1/completions", {"prompt": "a", "top_k": 5}, {"prompt": "a", "top_p": 2}),
        ("/v1/responses", {"input": [{"role": "user", "content": "a"}]}, {"input": [{"role": 1}]}),
        ("/generate", {"inputs": "a"}, {"inputs": "a", "parameters": {"do_sample": "yes"}}),
        ("/tokenize", {"prompt": "a"}, {"tokens": [1]}),
        ("/native/generate", {"prompt": [1]}, {"prompt": [1], "params": {"n": 0}}),
    ],
)
async def test_a_body_is_described_with_its_bounds(document, path, good, bad):
    body = document["paths"][path]["post"]["requestBody"]
    assert fits(document, body, good)
    assert not fits(document, body, bad)


async def test_each_route_wants_the_key_and_fails_in_the_shape_that_it_states(http, document):
    for method, path, operation in operations(document):
        replies = [await http.request(method, path)]
        assert (replies[0].status == 401) == bool(operation["security"]), path
        if "requestBody" in operation:
            ((scheme,),) = operation["security"]
            replies.append(await http.post(path, data="{", headers=bearer(KEYS[scheme])))
            assert replies[1].status in (400, 422), path
        for reply in replies:
            assert fits(document, operation["responses"]["default"], await reply.json()), path
