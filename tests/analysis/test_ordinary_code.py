"""Code that works in a script or a notebook works in a cell."""

import pytest
from harness import wait_until

FRAME = "import io, pandas as pd\ndf = pd.DataFrame({'a': [1, 2], 'b': ['x', '数']})\n"


@pytest.mark.parametrize(
    "code",
    [
        FRAME + "df.to_parquet('t.parquet'); pd.read_parquet('t.parquet').equals(df)",
        FRAME + "df.to_excel('t.xlsx', index=False); pd.read_excel('t.xlsx').equals(df)",
        FRAME + "'background-color' in df.style.background_gradient().to_html()",
        FRAME + "'| 数' in df.to_markdown()",
        FRAME + "pd.read_html(io.StringIO(df.to_html(index=False)))[0].equals(df)",
        FRAME + "import sqlite3; c = sqlite3.connect('t.db'); df.to_sql('t', c, index=False)\n"
        "pd.read_sql('select * from t', c).equals(df)",
        "import subprocess; subprocess.check_output(['python', '-c', 'print(1)']) == b'1\\n'",
        "import datetime as d, zoneinfo\n"
        "d.datetime(2020, 7, 1, tzinfo=zoneinfo.ZoneInfo('Europe/Paris')).tzname() == 'CEST'",
        "import getpass; getpass.getuser() == 'user'",
        "from joblib import Parallel, delayed\n"
        "Parallel(n_jobs=2)(delayed(lambda x: x * 2)(i) for i in range(3)) == [0, 2, 4]",
        "from concurrent.futures import ProcessPoolExecutor\n"
        "def double(x): return x * 2\n"
        "with ProcessPoolExecutor(2) as pool: doubled = list(pool.map(double, [1, 2]))\n"
        "doubled == [2, 4]",
        "import multiprocessing\n"
        "def double(x): return x * 2\n"
        "with multiprocessing.Pool(2) as pool: doubled = pool.map(double, [1, 2])\n"
        "doubled == [2, 4]",
        "import multiprocessing as m; m.set_start_method('spawn'); m.get_start_method() == 'spawn'",
        "import asyncio; asyncio.run(asyncio.sleep(0, True))",
        "import argparse; vars(argparse.ArgumentParser().parse_args()) == {}",
        "import pickle\nclass Point: pass\ntype(pickle.loads(pickle.dumps(Point()))) is Point",
        "import inspect\ndef f(): return 1\n'return 1' in inspect.getsource(f)",
        "open('/mnt/data/a', 'w').close(); import os; os.path.exists('/home/user/a')",
        "lines = !echo a\nlines == ['a']",
        "__name__ == '__main__'",
    ],
    ids=lambda code: ascii(code.removeprefix(FRAME))[:40],
)
def test_the_code_evaluates_to_true(session, code):
    assert session.value(code) == "True"


@pytest.mark.parametrize("cpus", [1, 2])
def test_a_matrix_product_has_as_many_threads_as_the_session_has_cpus(server, cpus):
    with server.session(limits={"cpus": cpus}) as session:
        session.run("import numpy as np, os, threadpoolctl\nbefore = os.listdir('/proc/self/task')")
        code = (
            "a = np.ones((600, 600)); a @ a\n"
            "added = len(os.listdir('/proc/self/task')) - len(before)\n"
            "{pool['num_threads'] for pool in threadpoolctl.threadpool_info()}, added"
        )
        assert session.value(code) == f"({{{cpus}}}, {cpus - 1})"


@pytest.mark.parametrize(
    ("code", "status"),
    [("big = np.ones(10**7); big", "ok"), ("(lambda big: 1/0)(np.ones(10**7))", "error")],
)
def test_old_results_and_tracebacks_pin_no_memory(server, code, status):
    with server.session(limits={"memory_mb": 512}) as session:
        session.run("import numpy as np")
        assert {session.execute(code)["status"] for _ in range(30)} == {status}


def test_out_keeps_recent_small_results_and_releases_large_ones(session):
    session.run("import numpy as np, pandas as pd, weakref")
    for code in ("np.ones(10**6)", "[np.ones(10**6)[:1]]", "pd.Series(np.ones(10**6))[:1]"):
        session.run(code)
        assert session.run("print(len(Out))")["stdout"] == "1\n"
        session.run("pass")
        assert session.run("print(len(Out), repr(_))")["stdout"] == "0 ''\n"
    counts = [session.run(str(number))["execution_count"] for number in range(102)]
    session.run("pass")
    assert session.value("list(Out)[0], len(Out)") == f"({counts[2]}, 100)"


def test_in_keeps_its_numbering_across_a_rollback(session):
    session.execute("1/0", keep="on_success")
    assert session.value("In[2]") == "'In[2]'"


def test_a_pythonpath_directory_can_be_created_after_startup(server):
    with server.session(env={"PYTHONPATH": "/home/user/lib"}) as session:
        session.upload("lib/mine.py", b"value = 42")
        assert session.value("import mine; mine.value") == "42"


def test_no_patch_is_skipped_with_the_locked_versions(session):
    session.run("import joblib, matplotlib.mathtext, threadpoolctl, scipy.linalg")
    session.run("from cellblock_kernel.patches import import_hooks, ipython, openblas")
    assert session.value("import_hooks.skipped_patches") == "[]"
    assert session.value("ipython.ARE_FAST_PATHS_ENABLED") == "True"
    controllers = "threadpoolctl.ThreadpoolController().select(user_api='blas').lib_controllers"
    code = f"[openblas.find_pool_variables(each) is not None for each in {controllers}]"
    assert session.value(code) == "[True, True]"


def test_background_commands_leave_no_zombies(session):
    session.run("import os, psutil\nfor _ in range(300): os.system('true &')")
    zombies = "[p for p in psutil.process_iter(['name', 'status']) if p.info['name'] == 'sh']"
    wait_until(lambda: session.value(zombies) == "[]", description="the reaping of every shell")


@pytest.mark.parametrize("env", [{}, {"PYTHONHASHSEED": "1"}], ids=["forked", "cold"])
def test_uploads_cannot_shadow_the_standard_library(server, env):
    with server.session(env=env) as session:
        for name in ("random", "email", "zmq"):
            session.upload(f"{name}.py", b"raise SystemError")
        session.upload("helpers.py", b"answer = 42")
        session.json("POST", "/restart")
        assert session.value("import helpers, email, random; helpers.answer") == "42"


def test_sessions_have_their_own_random_numbers(server, session):
    draw = "import random, numpy as np; np.random.rand(), random.random()"
    seeded = "np.random.seed(0); np.random.rand()"
    with server.session() as other:
        first, second = (each.value(draw).split() for each in (session, other))
        assert first[0] != second[0] and first[1] != second[1]
        assert session.value(seeded) == other.value(seeded) == "0.5488135039273248"


def test_the_time_zone_follows_the_environment(server):
    with server.session(env={"TZ": "Asia/Tokyo"}) as session:
        assert session.value("import time; time.tzname") == "('JST', 'JST')"
