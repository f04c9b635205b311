"""The OpenAPI document, and a page made from it that loads nothing from anywhere."""

from collections.abc import Iterator
from html import escape
from typing import Any

from litestar import MediaType, Request
from litestar.openapi import OpenAPIConfig, spec
from litestar.openapi.plugins import JsonRenderPlugin, OpenAPIRenderPlugin, YamlRenderPlugin
from litestar.openapi.spec import Components, OpenAPI, SecurityScheme

from oarlock.server.api.routes.health import VERSION

Schema = dict[str, Any]

DESCRIPTION = (
    "Send a token as `Authorization: Bearer TOKEN`. Routes under Workers take the worker token, and the "
    "others an API key or a JWT. The admin token opens all. Every error is an Error."
)
_STYLE = """
:root { color-scheme: light dark; --line: #8884; --soft: #888 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
details, section { border-top: 1px solid var(--line); padding: .4rem 0 }
summary { cursor: pointer } summary span, td + td + td { color: var(--soft) }
code { font: 13px ui-monospace, monospace; overflow-wrap: anywhere } b { display: inline-block; width: 4rem }
td { padding: .1rem 1rem .1rem 0; vertical-align: top } h3 { margin: .3rem 0 } nav a { margin-right: 1rem }
"""
_BOUNDS = {"minimum": "from", "maximum": "up to", "maxLength": "length up to", "maxItems": "entries up to"}


def openapi_config() -> OpenAPIConfig:
    return OpenAPIConfig(
        title="Oarlock",
        version=VERSION,
        description=DESCRIPTION,
        path="/",
        use_handler_docstrings=True,
        operation_id_creator=lambda handler, *_: handler.handler_name,
        components=Components(security_schemes={"bearer": SecurityScheme(type="http", scheme="bearer")}),
        render_plugins=[
            _Page(path="/docs"),
            _Json(media_type=MediaType.JSON),
            YamlRenderPlugin(),
        ],
    )


def describe_errors(document: OpenAPI) -> None:
    """Litestar describes errors of its own shape, which this server never sends."""
    schemas = document.components.schemas
    schemas["Error"] = spec.Schema(
        type=spec.OpenAPIType.OBJECT,
        required=["error", "timestamp"],
        properties={
            "error": spec.Schema(type=spec.OpenAPIType.STRING),
            "timestamp": spec.Schema(type=spec.OpenAPIType.STRING, format=spec.OpenAPIFormat.DATE_TIME),
        },
    )
    content = {
        MediaType.JSON.value: spec.OpenAPIMediaType(schema=spec.Reference("#/components/schemas/Error"))
    }
    for item in (document.paths or {}).values():
        for operation in filter(None, [item.get, item.post, item.delete]):
            successes = {code: each for code, each in (operation.responses or {}).items() if code != "400"}
            operation.responses = successes | {"default": spec.OpenAPIResponse("An error", content=content)}


class _Json(JsonRenderPlugin):
    def render(self, request: Request[Any, Any, Any], openapi_schema: Schema) -> bytes:
        mounted_at = request.scope.get("root_path") or "/"
        return super().render(request, openapi_schema | {"servers": [{"url": mounted_at}]})


class _Page(OpenAPIRenderPlugin):
    def render(self, request: Request[Any, Any, Any], openapi_schema: Schema) -> bytes:
        return "\n".join(_page(openapi_schema)).encode()


def _page(document: Schema) -> Iterator[str]:
    by_tag: dict[str, list[str]] = {}
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            by_tag.setdefault(operation["tags"][0], []).extend(_operation(method, path, operation))
    yield '<!doctype html><html lang="en"><meta charset="utf-8"><title>Oarlock API</title>'
    yield '<meta name="viewport" content="width=device-width, initial-scale=1">'
    yield f"<style>{_STYLE}</style><h1>Oarlock API</h1><p>{_prose(DESCRIPTION)}</p><nav>"
    yield from (f'<a href="#{escape(tag)}">{escape(tag)}</a>' for tag in [*by_tag, "Objects"])
    yield '<a href="openapi.json">openapi.json</a></nav>'
    for tag, parts in by_tag.items():
        yield f'<h2 id="{escape(tag)}">{escape(tag)}</h2>'
        yield from parts
    yield '<h2 id="Objects">Objects</h2>'
    for name, schema in document["components"]["schemas"].items():
        yield f'<section id="{escape(name)}"><h3>{escape(name)}</h3><table>'
        for field, kind in schema.get("properties", {}).items():
            yield _row(field, kind, "required" if field in schema.get("required", ()) else "")
        yield "</table></section>"


def _operation(method: str, path: str, operation: Schema) -> Iterator[str]:
    yield f"<details><summary><b>{method.upper()}</b><code>{escape(path)}</code> "
    yield f"<span>{_prose(operation.get('description', ''))}</span></summary><table>"
    for parameter in operation.get("parameters", ()):
        note = f"in the {parameter['in']}. {parameter.get('description', '')}"
        yield _row(parameter["name"], parameter["schema"], note)
    for label, message in [("body", operation.get("requestBody", {})), *operation["responses"].items()]:
        for content in message.get("content", {}).values():
            yield _row(label, content.get("schema", {}), "")
        if message and not message.get("content"):
            yield _row(label, {"type": "no body"}, "")
    yield "</table></details>"


def _row(name: str, schema: Schema, note: str) -> str:
    return f"<tr><td><code>{escape(name)}</code><td>{_kind(schema)}<td>{_prose(note)}"


def _kind(schema: Schema) -> str:
    if "$ref" in schema:
        name = escape(schema["$ref"].rpartition("/")[2])
        return f'<a href="#{name}">{name}</a>'
    if "oneOf" in schema:
        return " or ".join(_kind(choice) for choice in schema["oneOf"] if choice.get("type") != "null")
    if "enum" in schema:
        return " | ".join(
            f"<code>{escape(str(value))}</code>" for value in schema["enum"] if value is not None
        )
    kind = f"list of {_kind(schema['items'])}" if "items" in schema else None
    kind = kind or escape(str(schema.get("format") or schema.get("type", "any JSON")))
    return ", ".join([kind, *(f"{words} {schema[key]:,}" for key, words in _BOUNDS.items() if key in schema)])


def _prose(text: str) -> str:
    parts = escape(text).split("`")
    return "".join(f"<code>{part}</code>" if n % 2 else part for n, part in enumerate(parts))
