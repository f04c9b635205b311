"""The Jinja environment of the dashboard and of the API's reference page."""

from functools import cache

import jinja2

from oarlock.server import formatting


@cache
def templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(
            [jinja2.PackageLoader(f"oarlock.server.{each}") for each in ("dashboard", "api")]
        ),
        autoescape=True,
        auto_reload=False,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= formatting.FILTERS
    return environment
