"""A page in Chromium, and signing in to the console."""

import os
import shutil

import pytest
from playwright.async_api import async_playwright, expect

expect.set_options(timeout=30_000)

FLAGS = ["gpu", "quic", "background-networking", "component-update", "sync"]


def _errors_in(message):
    url = message.location["url"]
    # The browser fetches a tab's icon in its own time, which may be after the gateway has stopped.
    is_late_icon = url.endswith("/icon.svg") and "net::ERR_" in message.text
    return [f"{message.text} ({url})"] if message.type == "error" and not is_late_icon else []


@pytest.fixture
async def page():
    """Fails the test on any console error, unless the test takes it out of `page.errors`."""
    path = os.environ.get("CHROMIUM_BIN") or shutil.which("chromium")
    assert path, "No Chromium. Run scripts/test --full, or set CHROMIUM_BIN."
    async with async_playwright() as playwright:
        flags = [f"--disable-{flag}" for flag in FLAGS]
        browser = await playwright.chromium.launch(executable_path=path, args=flags)
        page = await browser.new_page()
        page.errors = []
        page.on("pageerror", lambda error: page.errors.append(str(error)))
        page.on("console", lambda message: page.errors.extend(_errors_in(message)))
        yield page
        await browser.close()
    assert page.errors == [], page.errors


async def sign_in(page, gateway, where="", identity="operator"):
    await page.goto(f"{gateway.url}/#/{where}")
    await expect(page.get_by_label("Token")).to_be_focused()
    await page.keyboard.insert_text(gateway.tokens[identity])
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("navigation")).to_be_visible()
