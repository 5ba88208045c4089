"""Headless Chromium, kept off the network."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def launch_chromium():
    with sync_playwright() as driver:
        # Chromium refuses to start as root with its sandbox on.
        sandbox = os.geteuid() != 0
        browser = driver.chromium.launch(
            executable_path=CHROMIUM, args=_FLAGS, chromium_sandbox=sandbox
        )
        try:
            yield browser
        finally:
            browser.close()
