"""Every page under axe-core, in both themes and at both sizes."""

import pytest

from oarlock.server import Server
from oarlock.server.dashboard.pages import ROUTES
from tests.server.dashboard.browsing import fill, press
from tests.server.dashboard.support import one_of_everything
from tests.support import tools

pytestmark = [pytest.mark.tools, pytest.mark.timeout(600)]

VIOLATIONS = """async () => {
    const rules = { "target-size": { enabled: true } };
    const { violations } = await axe.run({ rules, resultTypes: ["violations"] });
    return violations.flatMap(({ id, nodes }) => nodes.map(({ html }) => `${id}: ${html.slice(0, 120)}`));
}"""
SMALL_CONTROLS = """() => [...document.querySelectorAll("button, .button, nav a, select, summary")]
    .filter((control) => control.checkVisibility() && control.getBoundingClientRect().height < 44)
    .map((control) => `under 44 px: ${control.outerHTML.slice(0, 120)}`)"""


@pytest.mark.parametrize(("width", "theme"), [(1280, "light"), (1280, "dark"), (375, "light"), (375, "dark")])
def test_every_page_is_accessible(make_project, sqlite_url, host, page, width, theme):
    app, script, found = make_project(sqlite_url).app, tools.axe().read_text(), {}

    def check():
        page.evaluate(script)
        if problems := page.evaluate(VIOLATIONS) + (page.evaluate(SMALL_CONTROLS) if width < 700 else []):
            found[page.url] = problems

    paths = one_of_everything(app, "sample", tenant="acme")
    for route in ROUTES:
        assert route.method != "GET" or any(route.pattern.fullmatch(path.split("?")[0]) for path in paths), (
            route
        )
    host.application = server = Server(app, admin_token="admin")
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(color_scheme=theme)
    page.goto(f"{host.base}/ui/enqueue")
    check()
    fill(page, token="admin")
    press(page, "Sign in")
    fill(page, task="misspelt")
    press(page, "Enqueue job")
    check()
    for path in [*paths, "/missing"]:
        page.goto(f"{host.base}/ui{path}")
        page.evaluate("document.querySelectorAll('details:not(.sure)').forEach((each) => (each.open = true))")
        check()
    page.emulate_media(color_scheme="light")
    host.stop(server)
    assert not found, "\n".join(f"{url} {problem}" for url in found for problem in found[url])
