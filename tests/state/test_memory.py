"""A checkpoint neither reduces nor increases the memory that a cell may use."""

import pytest
from harness import get_error_message, get_notices

PRELUDE = "import numpy as np\ndef allocate(mib): return np.ones(mib << 17)\n"


@pytest.mark.parametrize(("limit_mb", "size_mb"), [(128, 80), (256, 190), (2048, 1200)])
def test_a_cell_that_fits_without_a_checkpoint_fits_with_one(server, limit_mb, size_mb):
    with server.session(limits={"memory_mb": limit_mb}) as session:
        session.run(PRELUDE + f"big = allocate({size_mb})")
        session.run("big += 1")
        session.run("big += 1")
        assert session.value("float(big.min()), float(big.max())") == "(3.0, 3.0)"
        session.run(f"del big; big = allocate({size_mb})")
        session.run("pass")
        assert session.json("GET")["usage"]["memory_mb"] < limit_mb


def test_a_checkpoint_that_was_spilled_to_disk_is_still_exact(server, crash):
    with server.session(limits={"memory_mb": 256}) as session:
        session.run(PRELUDE + "import time; big = allocate(190); numbers = (n for n in [1, 2])")
        result = crash(session, "next(numbers); big += 1; time.sleep(1)")
        assert list(get_notices(result)) == ["rolled_back"]
        assert session.value("float(big.max()), next(numbers)") == "(1.0, 1)"
        # The kernel now comes from an image, whose page cache must be reclaimable too.
        session.run("big += 1")
        session.run("big += 1; time.sleep(1)")
        assert session.json("POST", "/undo")["variables"] == "rolled_back"
        assert session.value("float(big.min()), float(big.max())") == "(2.0, 2.0)"


def test_an_array_is_counted_in_the_usage_after_a_wake(session):
    session.run(PRELUDE + "big = allocate(191)")
    session.json("POST", "/hibernate")
    assert session.value("float(big.sum())") == str(float(191 << 17))
    assert session.json("GET")["usage"]["memory_mb"] >= 191


@pytest.mark.parametrize(
    ("limit_mb", "held_mb", "cell"),
    [
        (128, 0, "allocate(130).sum()"),
        (256, 0, "more = allocate(260)"),
        (256, 150, "more = allocate(120)"),
        (256, 150, "allocate(200).sum()"),
        (256, 150, "big += 1; more = allocate(120)"),
    ],
)
def test_a_cell_cannot_use_the_allowance_of_its_checkpoint(server, limit_mb, held_mb, cell):
    with server.session(limits={"memory_mb": limit_mb}) as session:
        session.run(PRELUDE + f"big = allocate({held_mb})")
        result = session.execute(cell)
        assert result["status"] == "out_of_memory"
        assert f"limits.memory_mb is {limit_mb}" in result["error"]["value"]
        assert session.value("bool((big == 1).all()), 'more' in dir()") == "(True, False)"


def test_the_limit_can_be_raised_for_a_retry(server):
    with server.session(limits={"memory_mb": 128}) as session:
        session.run(PRELUDE + "first = allocate(60)")
        assert session.execute("second = allocate(200)")["status"] == "out_of_memory"
        session.json("PATCH", limits={"memory_mb": 512})
        session.run("second = allocate(200)")
        response = session.call("PATCH", json={"limits": {"memory_mb": 200}})
        assert "in use" in get_error_message(response, 409)
        assert session.value("first.size + second.size") == str(260 << 17)


def test_one_kernels_checkpoint_does_not_count_against_another(server):
    with server.session(limits={"memory_mb": 384}) as session:
        other = {"kernel_id": session.json("POST", "/kernels")["id"]}
        session.run(PRELUDE, **other)
        session.run(PRELUDE + "big = allocate(150)")
        session.run("big += 1")
        session.run("own = allocate(140)", **other)
        assert session.execute("more = allocate(120)", **other)["status"] == "out_of_memory"
        assert session.value("float(big.max())") == "2.0"
