import time


def wait_until(condition, timeout=120):
    """Poll until `condition` returns a true value, and return it."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result
