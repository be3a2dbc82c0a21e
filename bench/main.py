"""Runs the benchmark's groups, and prints one Markdown table for each."""

import argparse
import importlib
import os
import platform
import re
import sys
import tempfile
from pathlib import Path

from measure import Table
from peers import Gateway

GROUPS = ["start", "cells", "apis", "state", "work", "transfer", "density"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"{', '.join(GROUPS)} (the default), endurance")
    groups = parser.parse_args().groups or GROUPS
    if unknown := set(groups) - {*GROUPS, "endurance"}:
        parser.error(f"unknown group: {unknown.pop()}")
    model = re.findall(r"model name\s*: (.*)|$", Path("/proc/cpuinfo").read_text())[0]
    print(f"{model}, {os.cpu_count()} cores, Python {platform.python_version()}")
    with tempfile.TemporaryDirectory() as directory, Gateway(Path(directory)) as gateway:
        # This is the stock kernels' working directory, and holds their history and caches.
        os.chdir(directory)
        os.environ.update(
            IPYTHONDIR=directory, PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        )
        for name in groups:
            importlib.import_module(name).run_group(Table(name), gateway)


if __name__ == "__main__":
    main()
