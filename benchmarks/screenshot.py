"""Take a picture of a model's dashboard, from its store. It needs Chromium and the dev extra.

    python benchmarks/screenshot.py CONFIG OUT.png [--height 760] [--dark] [--url URL]

Take it while the model runs, or the page says that no controller is running.
"""

import argparse
import os
import sys
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from cl_runtime.config.load import load_config
from cl_runtime.serving.http.access import PREDICT_TOKEN
from tests.support.browser import launch_chromium


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("out")
    parser.add_argument("--height", type=int, help="in pixels; by default the whole page")
    parser.add_argument("--dark", action="store_true")
    parser.add_argument("--url", help="of a server on 127.0.0.1; by default one is started")
    arguments = parser.parse_args()
    config = load_config(arguments.config)
    with ExitStack() as stack:
        if not (url := arguments.url):
            from tests.support.replica import run_replica

            url = str(stack.enter_context(run_replica(config)).base_url)
        token = os.environ.get(PREDICT_TOKEN)
        page = stack.enter_context(launch_chromium()).new_page(
            viewport={"width": 1280, "height": arguments.height or 800},
            device_scale_factor=1.5,
            color_scheme="dark" if arguments.dark else "light",
            extra_http_headers={"Authorization": f"Bearer {token}"} if token else None,
        )
        page.goto(f"{url.rstrip('/')}/#/{config.name}")
        page.wait_for_selector("#connection:text('live')", timeout=120_000)
        page.wait_for_timeout(2500)
        page.screenshot(path=arguments.out, full_page=not arguments.height)


if __name__ == "__main__":
    main()
