"""The OpenAPI document, and the /docs page, which needs no script or CDN."""

from typing import Any

from litestar import MediaType, Request
from litestar.openapi import OpenAPIConfig, spec
from litestar.openapi.plugins import JsonRenderPlugin, OpenAPIRenderPlugin, YamlRenderPlugin
from litestar.openapi.spec import Components, OpenAPI, SecurityScheme

from oarlock.server.api.routes.health import VERSION
from oarlock.server.templating import templates

Schema = dict[str, Any]

DESCRIPTION = (
    "Send a token as `Authorization: Bearer TOKEN`. Routes under Workers take the worker token, and the "
    "others an API key or a JWT. The admin token opens all. Every error is an Error."
)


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
    """Replace the error responses that Litestar documents with the `Error` that this server sends."""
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
        for operation in filter(None, [item.get, item.post, item.patch, item.delete]):
            successes = {code: each for code, each in (operation.responses or {}).items() if code != "400"}
            operation.responses = successes | {"default": spec.OpenAPIResponse("An error", content=content)}


class _Json(JsonRenderPlugin):
    def render(self, request: Request[Any, Any, Any], openapi_schema: Schema) -> bytes:
        mounted_at = request.scope.get("root_path") or "/"
        return super().render(request, openapi_schema | {"servers": [{"url": mounted_at}]})


class _Page(OpenAPIRenderPlugin):
    def render(self, request: Request[Any, Any, Any], openapi_schema: Schema) -> bytes:
        by_tag: dict[str, list[tuple[str, str, Schema]]] = {}
        for path, methods in openapi_schema["paths"].items():
            for method, operation in methods.items():
                by_tag.setdefault(operation["tags"][0], []).append((method, path, operation))
        page = templates().get_template("api_reference.html")
        return page.render(document=openapi_schema, by_tag=by_tag).encode()
