"""A page in Chromium, signing in to the console, and checking that a page is accessible."""

import os
import shutil
from pathlib import Path

import pytest
from playwright.async_api import async_playwright, expect

from support.gateway import STOPPED

expect.set_options(timeout=30_000)

FLAGS = ["gpu", "quic", "background-networking", "component-update", "sync"]
PHONE = {"width": 375, "height": 740}
_SERIOUS_FINDINGS = """async () => {
  const { violations } = await axe.run({ resultTypes: ["violations"], preload: false });
  return violations
    .filter(({ impact }) => impact === "serious" || impact === "critical")
    .flatMap(({ id, nodes }) => nodes.map((node) => `${id}: ${node.html} ${node.failureSummary}`));
}"""


def _errors_in(message):
    url = message.location["url"]
    # A page outlives the test's gateway, and goes on polling it until the browser is closed.
    is_late = "net::ERR_" in message.text and url.startswith(tuple(STOPPED))
    return [f"{message.text} ({url})"] if message.type == "error" and not is_late else []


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
        STOPPED.clear()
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


async def accessible(page):
    """Fails on a serious or critical finding of axe-core's, or if a phone must scroll sideways.

    It looks twice: in light colours at the page's own size, and in dark ones at a phone's.
    """
    if not await page.evaluate("'axe' in window"):
        axe = Path(os.environ["NODE_TOOLS"], "node_modules/axe-core/axe.min.js")
        await page.evaluate(axe.read_text())  # The page's policy would refuse a script tag.
    size = page.viewport_size
    findings = await page.evaluate(_SERIOUS_FINDINGS)
    await page.emulate_media(color_scheme="dark")
    await page.set_viewport_size(PHONE)
    findings += [f"dark, phone: {each}" for each in await page.evaluate(_SERIOUS_FINDINGS)]
    width = await page.evaluate("document.documentElement.scrollWidth")
    await page.emulate_media(color_scheme="light")
    await page.set_viewport_size(size)
    assert not findings, "\n".join(findings)
    assert width <= PHONE["width"], f"A phone must scroll sideways: the page is {width} px wide."
