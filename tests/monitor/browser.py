"""The system's Chromium, driven by Playwright."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

PATIENCE_MS = 120_000
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
# How many of a chart's pixels have one of the page's colours.
PAINTED = """([id, name]) => {
  const probe = document.createElement("canvas").getContext("2d");
  probe.fillStyle = getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
  probe.fillRect(0, 0, 1, 1);
  const [wanted] = new Uint32Array(probe.getImageData(0, 0, 1, 1).data.buffer);
  const canvas = document.querySelector(`#${id} canvas`);
  const image = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  return new Uint32Array(image.data.buffer).filter((pixel) => pixel === wanted).length;
}"""


@contextmanager
def open_page(url):
    """Fails if the page's scripts raise, break its security policy, or ask for anything from elsewhere."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "the dashboard's test needs Chromium; scripts/test installs it"
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=FLAGS).new_page()
        page.set_default_timeout(PATIENCE_MS)
        faults, requests = [], []
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Security Policy" in message.text and faults.append(message.text))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url)
        yield page
        assert not faults
        assert requests and all(request.startswith(url) for request in requests)


def photograph(page, name):
    """With SCREENSHOTS set to a folder, save the page there as a desktop and a phone show it."""
    if folder := os.environ.get("SCREENSHOTS"):
        for width in (390, 1280):
            page.set_viewport_size({"width": width, "height": 720})
            page.wait_for_timeout(500)  # for the charts to follow
            page.screenshot(path=f"{folder}/{name}-{width}.png", full_page=True)
