"""Libraries with pools of threads or processes work after a rollback and after a hibernation."""

import re

import pytest
from harness import get_notices

LIBRARY_CELLS = {
    "numpy": ("import numpy as np; a = np.ones((600, 600))", "assert (a @ a)[0, 0] == 600"),
    "scikit-learn": (
        "import numpy as np; from sklearn.cluster import KMeans; points = np.random.rand(4000, 4)",
        "assert len(KMeans(3, n_init=1).fit(points).cluster_centers_) == 3",
    ),
    "joblib": (
        "from joblib import Parallel, delayed",
        "assert Parallel(n_jobs=2)(delayed(abs)(n) for n in (-1, -2)) == [1, 2]",
    ),
    "pyarrow": (
        "import pyarrow.csv; open('t.csv', 'w').write('a\\n' + '1\\n' * 900_000)",
        "assert pyarrow.csv.read_csv('t.csv').group_by('a').aggregate([]).num_rows == 1",
    ),
    "executors": (
        "from concurrent.futures import *; pools = ThreadPoolExecutor(2), ProcessPoolExecutor(2)",
        "assert [pool.submit(abs, -1).result() for pool in pools] == [1, 1]",
    ),
}


@pytest.mark.parametrize("library", LIBRARY_CELLS)
def test_a_pool_works_after_rollbacks_and_a_hibernation(session, crash, library):
    setup, check = LIBRARY_CELLS[library]
    session.run(f"{setup}\n{check}")
    for _ in range(2):
        notices = get_notices(crash(session, check, timeout_s=60))
        assert list(notices) == ["rolled_back"], notices
        session.run(check, timeout_s=60)
    assert session.json("POST", "/hibernate")["skipped"] == []
    result = session.run(check, timeout_s=60)
    assert (result["variables"], list(get_notices(result))) == ("kept", ["woken"]), result


@pytest.mark.parametrize("start_method", ["fork", "forkserver", "spawn"])
@pytest.mark.parametrize("disturbance", ["crash", "hibernation"])
def test_process_pools_with_each_start_method(session, crash, start_method, disturbance):
    session.run(
        f"""
import multiprocessing, time
from concurrent.futures import ProcessPoolExecutor
context = multiprocessing.get_context({start_method!r})
executor = ProcessPoolExecutor(1, context); executor.submit(abs, -1).result()
pool = context.Pool(1); pool.map(abs, [-1])
future, async_result = executor.submit(time.sleep, 600), pool.apply_async(time.sleep, (600,))
"""
    )
    if disturbance == "crash":
        result = crash(session)
    else:
        session.json("POST", "/hibernate")
        result = session.run("pass")
    names = re.findall(r"(\w+) \(", get_notices(result)["not_restored"])
    assert sorted(names) == ["async_result", "future", "pool"], get_notices(result)
    for code, error_name in [
        ("pool.map(abs, [-1])", "ValueError"),
        ("async_result.get()", "BrokenExecutor"),
        ("future.result()", "BrokenProcessPool"),
    ]:
        assert session.execute(code, timeout_s=20)["error"]["name"] == error_name
    session.run("pool.terminate(); pool.join(); pool = context.Pool(1)", timeout_s=20)
    values = session.value("executor.submit(abs, -2).result(), pool.map(abs, [-3])", timeout_s=20)
    assert values == "(2, [3])"


def test_polars_is_rolled_back_exactly(server, crash, with_dataframe_libraries):
    check = "assert frame.group_by('k').agg(pl.col('v').sum())['v'].sum() == 200_000"
    with server.session(snapshot=with_dataframe_libraries) as session:
        session.run("import polars as pl")
        session.run(f"frame = pl.DataFrame({{'k': [1, 2] * 100_000, 'v': 1}})\n{check}")
        for _ in range(2):
            assert list(get_notices(crash(session, "del frame"))) == ["rolled_back"]
            session.run(check, timeout_s=60)
        session.run("del frame")
        assert session.json("POST", "/undo")["variables"] == "rolled_back"
        session.run(check, timeout_s=60)


def test_a_700_mb_polars_frame_is_rolled_back_without_a_copy_on_disk(
    server, crash, with_dataframe_libraries
):
    with server.session(snapshot=with_dataframe_libraries) as session:
        session.run("import polars as pl; frame = pl.select(v=pl.int_range(87_500_000))")
        assert list(get_notices(crash(session, "del frame"))) == ["rolled_back"]
        assert session.value("frame['v'].max()") == "87499999"
        assert not list((server.data_dir / "sessions" / session.id).glob("snapshots/*"))


def test_a_typo_does_not_lose_duckdb_tables(server, with_dataframe_libraries):
    with server.session(snapshot=with_dataframe_libraries) as session:
        session.run("import duckdb; db = duckdb.connect(); db.sql('set threads = 2')")
        session.run("db.sql('create table t as from range(1000)')")
        result = session.execute("db.sql('delete from t'); db.slq('from t')", keep="on_success")
        assert (result["variables"], list(get_notices(result))) == ("rolled_back", ["rolled_back"])
        assert session.value("db.sql('select count(*) from t').fetchall()") == "[(1000,)]"


@pytest.mark.parametrize("before", ["select 1", "checkpoint"])
@pytest.mark.parametrize("after", ["select 1", "checkpoint"])
def test_a_duckdb_file_keeps_what_a_failed_cell_committed(
    server, crash, with_dataframe_libraries, before, after
):
    count = "db.sql('select count(*) from t').fetchall()"
    with server.session(snapshot=with_dataframe_libraries) as session:
        session.run(
            "import duckdb; db = duckdb.connect('d.duckdb'); db.sql('set threads = 2')\n"
            f"db.sql('create table t as from range(1000)'); db.execute({before!r}).fetchall()"
        )
        notices = get_notices(
            crash(session, f"db.sql('insert into t values (1)'); db.execute({after!r}).fetchall()")
        )
        assert list(notices) == ["rolled_back", "restored_differently"], notices
        assert "db (" in notices["restored_differently"]
        assert session.value(count) == "[(1001,)]"
        session.run("db.sql('insert into t values (2)'); db.close()")
        assert session.value(f"db = duckdb.connect('d.duckdb'); {count}") == "[(1002,)]"


def test_a_failed_cell_that_changed_a_duckdb_file_can_be_retried(server, with_dataframe_libraries):
    create = "duckdb.sql('create table if not exists t as from range(9)')"
    with server.session(snapshot=with_dataframe_libraries) as session:
        session.run("import duckdb; duckdb.sql(\"attach 'd.duckdb'; use d\")")
        result = session.execute(f"{create}; misspelled_name", keep="on_success")
        assert "d.duckdb (" in get_notices(result)["restored_differently"]
        session.run(create)
        # After a restart, DuckDB replays the log, which must not create the table twice.
        session.json("POST", "/restart")
        count = "duckdb.connect('d.duckdb').sql('select count(*) from t').fetchall()"
        assert session.value(f"import duckdb; {count}") == "[(9,)]"


def test_packages_are_forked_and_hibernated(server, fork, with_dataframe_libraries):
    with server.session(snapshot=with_dataframe_libraries) as session:
        session.run("import polars as pl; frame = pl.DataFrame({'v': range(100_000)})")
        (copy,), skipped = fork(session)
    assert skipped == {}
    copy.json("POST", "/hibernate")
    assert copy.value("frame.select(pl.col('v').max()).item()") == "99999"
