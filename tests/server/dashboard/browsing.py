"""What a person does in a browser."""

from playwright.sync_api import expect


def press(page, name):
    with page.expect_navigation():
        page.get_by_role("button", name=name, exact=True).click()


def follow(page, name):
    with page.expect_navigation():
        page.get_by_role("link", name=name, exact=True).click()


def fill(page, **fields):
    """In the first form that has each field."""
    for name, value in fields.items():
        page.locator(f"[name={name}]:visible").first.fill(str(value))


def says(page, text):
    expect(page.locator("main")).to_contain_text(text)


def refresh(page):
    page.evaluate("dueRefresh()")
