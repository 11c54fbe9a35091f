"""Looks at the jobs through dunlin's own commands."""

import json
import subprocess
import time


def states():
    listing = subprocess.check_output(["dunlin", "jobs", "--all", "--json"])
    return [job["state"] for job in sorted(json.loads(listing), key=lambda job: job["id"])]


def until(check):
    deadline = time.monotonic() + 90
    while not check():
        assert time.monotonic() < deadline, states()
        time.sleep(0.1)
