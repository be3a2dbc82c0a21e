"""Installs packages with uv so that the install can be rolled back after any failure or kill.

uv removes a package's old version before it copies the new one. So `install` first backs up each
file that will be replaced, and after any failure the server runs `roll-back`.
"""

import fcntl
import os
import re
import shutil
import site
import subprocess
import sys
from collections.abc import Callable, Iterator

_BACKUP_DIRECTORY = os.path.join(sys.prefix, ".cellblock-stash")
_BACKUP_FILES_DIRECTORY = os.path.join(_BACKUP_DIRECTORY, "files")
# The names of the packages that change. It is written last, and uv changes nothing before that.
_PLAN_PATH = os.path.join(_BACKUP_DIRECTORY, "plan")
# Lets the real run use what the dry run fetched and built.
_CACHE_DIRECTORY = os.path.join(os.environ.get("TMPDIR", "/tmp"), ".cellblock-install")
# A hard link makes overlayfs copy the file up and fsync it, which is slow for many small files.
_MIN_HARD_LINK_BYTES = 2**20
_PLANNED_CHANGE = re.compile(r" ([-+~]) ([\w.-]+)")


def install(requirements: list[str]) -> int:
    _clean_up()
    os.environ.pop("UV_NO_CACHE", None)
    uv = ["uv", "pip", "install", "--no-config", "--no-progress", "--cache-dir", _CACHE_DIRECTORY]
    planned, replaced = set(), set()
    with subprocess.Popen(
        [*uv, "--dry-run", "--", *requirements], stderr=subprocess.PIPE, errors="replace"
    ) as dry_run:
        for line in dry_run.stderr or ():
            if change := _PLANNED_CHANGE.match(line):
                planned.add(_normalize_name(change[2]))
                if change[1] != "+":
                    replaced.add(_normalize_name(change[2]))
            elif not line.startswith(("Using Python ", "Would ", "Resolved ")):
                print(line, end="", flush=True)
    if dry_run.returncode != 0:
        return dry_run.returncode

    if planned:
        os.makedirs(_BACKUP_FILES_DIRECTORY)
        for path in _list_recorded_files(replaced.__contains__) if replaced else ():
            _back_up_file(path)
        with open(f"{_PLAN_PATH}.draft", "w") as plan:
            plan.write("\n".join(planned))
        os.rename(plan.name, _PLAN_PATH)
        if status := subprocess.call([*uv, "--", *requirements]):
            return status
        os.unlink(_PLAN_PATH)
    _clean_up()
    return 0


def _back_up_file(path: str) -> None:
    backup_path = os.path.join(_BACKUP_FILES_DIRECTORY, os.path.relpath(path, sys.prefix))
    if os.path.lexists(path) and not os.path.lexists(backup_path):
        os.makedirs(os.path.dirname(backup_path), exist_ok=True)
        link_or_copy = os.link if os.lstat(path).st_size >= _MIN_HARD_LINK_BYTES else shutil.copy
        link_or_copy(path, backup_path, follow_symlinks=False)


def roll_back() -> None:
    # This comes first, since the disk may be full.
    shutil.rmtree(_CACHE_DIRECTORY, ignore_errors=True)
    if os.path.exists(_PLAN_PATH):
        # uv's own lock, which a killed uv holds until its last write has ended.
        with open(os.path.join(sys.prefix, ".lock"), "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            _remove_new_files()
            for directory, _, names in os.walk(_BACKUP_FILES_DIRECTORY):
                destination = os.path.join(
                    sys.prefix, os.path.relpath(directory, _BACKUP_FILES_DIRECTORY)
                )
                os.makedirs(destination, exist_ok=True)
                for name in names:
                    os.replace(os.path.join(directory, name), os.path.join(destination, name))
    _clean_up()


def _remove_new_files() -> None:
    """Removes each file written after the plan, unless a package outside the plan owns it."""
    plan_time_ns = os.stat(_PLAN_PATH).st_ctime_ns
    with open(_PLAN_PATH) as plan:
        planned = plan.read().split()
    unaffected_files = set(_list_recorded_files(lambda name: name not in planned))
    for directory, _, names in os.walk(sys.prefix, topdown=False):
        if (
            directory.startswith(_BACKUP_DIRECTORY)
            or directory == sys.prefix
            or os.stat(directory).st_ctime_ns < plan_time_ns
        ):
            continue
        for path in (os.path.join(directory, name) for name in names):
            if path not in unaffected_files and os.lstat(path).st_ctime_ns >= plan_time_ns:
                os.unlink(path)
        # An empty directory would import as a namespace package.
        if not os.listdir(directory):
            os.rmdir(directory)


def _list_recorded_files(is_selected: Callable[[str], bool]) -> Iterator[str]:
    import csv

    directory = site.getsitepackages()[0]
    for entry in os.listdir(directory):
        record = os.path.join(directory, entry, "RECORD")
        is_package = entry.endswith(".dist-info") and os.path.exists(record)
        if is_package and is_selected(_normalize_name(entry.partition("-")[0])):
            with open(record, newline="", errors="surrogateescape") as rows:
                for row in filter(None, csv.reader(rows)):
                    path = os.path.normpath(os.path.join(directory, row[0]))
                    if path.startswith(sys.prefix + os.sep):
                        yield path


def _normalize_name(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _clean_up() -> None:
    for directory in (_BACKUP_DIRECTORY, _CACHE_DIRECTORY):
        shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    if sys.argv[1] == "roll-back":
        roll_back()
    elif (status := install(sys.argv[2:])) < 0:
        # Die of the same signal as uv, so that the server names the signal and the limits.
        os.kill(os.getpid(), -status)
        sys.exit(1)
    else:
        sys.exit(status)
