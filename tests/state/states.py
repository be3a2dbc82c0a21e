"""The states that `test_differential.py` compares. They share one namespace."""

from typing import NamedTuple


class State(NamedTuple):
    setup: str
    probe: str
    """A cell whose last expression depends on the state."""
    writes_outside: bool = False
    """Whether the probe changes a file or shared memory, which a rollback does not revert."""


IMPORTS = """
import asyncio, collections, contextlib, contextvars, csv, ctypes, dataclasses, datetime
import decimal, enum, fcntl, functools, gc, gzip, hashlib, http.server, io, itertools, json, locale
import logging, mmap, multiprocessing, os, pathlib, queue, random, re, resource, select, signal
import socket, sqlite3, subprocess, sys, tarfile, tempfile, threading, time, typing, urllib.request
import warnings, weakref, zipfile, zlib
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import shared_memory
import numpy as np, pandas as pd
def write_text(path, text): pathlib.Path(path).write_text(text)
def read_text(path): return pathlib.Path(path).read_text()
"""

OBJECTS = {
    "generator": State("numbers = (n * n for n in range(9)); next(numbers)", "list(numbers)"),
    "suspended coroutine": State(
        "def accumulate():\n"
        "    total = 0\n"
        "    while True: total += yield total\n"
        "accumulator = accumulate(); next(accumulator); accumulator.send(5)",
        "accumulator.send(2)",
    ),
    "iterators": State(
        "ahead, behind = itertools.tee(itertools.count(3)); next(ahead)\n"
        "matches = re.finditer('a.', 'ab ac ad'); next(matches)",
        "next(ahead), next(behind), [match[0] for match in matches]",
    ),
    "closure": State(
        "def create_counter():\n"
        "    count = 0\n"
        "    def increment():\n"
        "        nonlocal count; count += 1\n"
        "    return increment, lambda: count\n"
        "increment, get_count = create_counter(); increment()",
        "increment(), get_count()",
    ),
    "lru_cache": State(
        "cached = functools.lru_cache(lambda n: n + 1); cached(1); cached(1)",
        "cached(1), cached.cache_info()",
    ),
    "enum with __init__": State(
        "class Planet(enum.Enum):\n"
        "    EARTH = (5.97, 6.37)\n"
        "    def __init__(self, mass, radius): self.mass, self.radius = mass, radius",
        "Planet.EARTH.mass, Planet((5.97, 6.37)) is Planet.EARTH",
    ),
    "TypedDict": State(
        "class Movie(typing.TypedDict):\n    year: int", "typing.get_type_hints(Movie)"
    ),
    "redefined class": State(
        "@dataclasses.dataclass\nclass Point:\n    x: int\nold_point = Point(1)\n"
        "@dataclasses.dataclass\nclass Point:\n    y: int",
        "old_point, isinstance(old_point, Point)",
    ),
    "exception with two arguments": State(
        "class RowError(Exception):\n"
        "    def __init__(self, row, column): super().__init__(f'{row}:{column}')\n"
        "try: raise RowError(1, 2)\n"
        "except RowError as error: row_error = error",
        "row_error, row_error.__traceback__.tb_lineno",
    ),
    "identity and hash": State(
        "sentinel = object(); by_id = {id(sentinel): 1}; word_hash = hash('word')",
        "by_id[id(sentinel)], word_hash == hash('word')",
    ),
    "weak references": State(
        "class Node: pass\n"
        "node = Node(); finalized = []; nodes = weakref.WeakValueDictionary(a=node)\n"
        "weakref.finalize(node, finalized.append, 1)",
        "present = list(nodes); del node; present, list(nodes), finalized",
    ),
    "deep nesting": State(
        "nested = None\nfor _index in range(50_000): nested = [nested]",
        "depth = 0\nwhile nested: nested, depth = nested[0], depth + 1\ndepth",
    ),
    "hash and compressor": State(
        "digest = hashlib.sha256(b'a'); compressor = zlib.compressobj()\n"
        "compressed = compressor.compress(b'abc')",
        "digest.update(b'b'); digest.hexdigest(), zlib.decompress(compressed + compressor.flush())",
    ),
    "ctypes pointers": State(
        "c_number = ctypes.c_int(4); c_pointer = ctypes.pointer(c_number)\n"
        "c_callback = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: c_number.value)",
        "c_pointer[0] += 1; c_callback()",
    ),
    "entered context": State(
        "exits = []; stack = contextlib.ExitStack(); stack.callback(exits.append, 1)",
        "stack.close(); exits",
    ),
    "context variable": State(
        "tenant = contextvars.ContextVar('tenant'); tenant.set('a')", "tenant.get()"
    ),
    "views in attributes": State(
        "class Grid: pass\n"
        "grid = Grid(); grid.cells = np.zeros((4, 4)); grid.row = grid.cells[1]\n"
        "grid.buffer = memoryview(grid.cells)",
        "grid.row += 2; float(grid.cells.sum()), grid.buffer[1, 1]",
    ),
}

INTERPRETER = {
    "import with a side effect": State(
        "write_text('etl.py', \"with open('out.csv', 'w') as file: file.write('header;')\")\n"
        "import etl\nwith open('out.csv', 'a') as file: file.write('row;')",
        "import etl; read_text('out.csv')",
    ),
    "module attribute": State(
        "write_text('cfg.py', 'RATE = 1')\nimport cfg; cfg.RATE = 25",
        "import cfg; cfg.RATE",
    ),
    "patched module": State(
        "json.dump_sorted = lambda value: sorted(value)", "json.dump_sorted('ba')"
    ),
    "autoreload": State(
        "write_text('reloaded.py', 'def get_version(): return 1')\n"
        "%load_ext autoreload\n%autoreload 1\n%aimport reloaded",
        "write_text('reloaded.py', 'def get_version(): return 20')\n"
        "os.utime('reloaded.py', (4e9, 4e9))\n"
        "get_ipython().events.trigger('pre_run_cell', None); reloaded.get_version()",
        writes_outside=True,
    ),
    "IPython magic and formatter": State(
        "get_ipython().register_magic_function(lambda line: line * 2, magic_name='double')\n"
        "class Money: pass\n"
        "get_ipython().display_formatter.formatters['text/plain'].for_type(\n"
        "    Money, lambda value, printer, cycle: printer.text('$'))",
        "doubled = %double ab\ndoubled, Money()",
    ),
    "decimal": State(
        "decimal.getcontext().rounding = decimal.ROUND_DOWN; decimal.getcontext().prec = 5",
        "decimal.Decimal(2) / 3",
    ),
    "print options": State(
        "np.set_printoptions(precision=2); pd.set_option('display.precision', 1)",
        "str(np.array([1 / 3])), str(pd.Series([1 / 3]))",
    ),
    "logging": State(
        "logger = logging.getLogger('job'); logger.setLevel('DEBUG')\n"
        "logger.addHandler(logging.FileHandler('job.log')); logger.debug('one')",
        "logging.getLogger('job').debug('two'); read_text('job.log')",
        writes_outside=True,
    ),
    "warning filters": State(
        "warnings.filterwarnings('error', 'strict')",
        "try: warnings.warn('strict'); raised = False\nexcept UserWarning: raised = True\nraised",
    ),
    "random generators": State(
        "random.seed(1); np.random.seed(2); generator = np.random.default_rng(3)\n"
        "generator.random()",
        "random.random(), np.random.rand(), generator.random()",
    ),
    "interpreter settings": State(
        "sys.setrecursionlimit(4321); gc.set_threshold(901); sys.setswitchinterval(0.004)\n"
        "csv.register_dialect('pipes', delimiter='|'); sys.path.append('/nonexistent')",
        "(sys.getrecursionlimit(), gc.get_threshold()[0], sys.getswitchinterval(),\n"
        " csv.get_dialect('pipes').delimiter, sys.path[-1])",
    ),
}

PROCESS = {
    "environment and time zone": State(
        "os.environ.update(STAGE='two', TZ='XYZ-9'); time.tzset(); os.putenv('NATIVE_ONLY', '1')",
        "time.localtime(0).tm_hour, subprocess.getoutput('echo $STAGE $NATIVE_ONLY')",
    ),
    "locale": State(
        "locale.setlocale(locale.LC_TIME, 'C.UTF-8')", "locale.setlocale(locale.LC_TIME)"
    ),
    "umask": State("os.umask(0o027)", "subprocess.getoutput('umask')"),
    "resource limit": State(
        "resource.setrlimit(resource.RLIMIT_NOFILE, (777, 888))",
        "resource.getrlimit(resource.RLIMIT_NOFILE)",
    ),
    "signal handler": State(
        "received = []; signal.signal(signal.SIGUSR1, lambda number, _: received.append(number))",
        "signal.raise_signal(signal.SIGUSR1); received",
    ),
    "signal mask": State(
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH])",
        "signal.pthread_sigmask(signal.SIG_BLOCK, [])",
    ),
    "interval timer": State(
        "signal.setitimer(signal.ITIMER_REAL, 9000, 77)",
        "remaining_s, interval_s = signal.getitimer(signal.ITIMER_REAL)\n"
        "remaining_s > 8000, interval_s",
    ),
    "process and thread id": State(
        "original_ids = os.getpid(), threading.get_native_id()",
        "original_ids == (os.getpid(), threading.get_native_id())",
    ),
    "monotonic clock": State(
        "started_at = time.monotonic()", "0 < time.monotonic() - started_at < 900"
    ),
    "pipe with unread bytes": State(
        "pipe_reader, pipe_writer = os.pipe(); os.write(pipe_writer, b'ab')",
        "os.write(pipe_writer, b'c'); os.read(pipe_reader, 9)",
    ),
    "socket pair": State(
        "near, far = socket.socketpair(); near.send(b'ab')", "near.send(b'c'); far.recv(9)"
    ),
    "epoll and eventfd": State(
        "event_descriptor = os.eventfd(3); poller = select.epoll()\n"
        "poller.register(event_descriptor, select.EPOLLIN)",
        "poller.poll(5) == [(event_descriptor, select.EPOLLIN)], os.eventfd_read(event_descriptor)",
    ),
    "finished subprocess": State(
        "finished = subprocess.Popen('echo out; exit 3', shell=True, stdout=subprocess.PIPE)\n"
        "finished.wait()",
        "finished.stdout.read(), finished.wait()",
    ),
    "private anonymous mapping": State(
        "private_map = mmap.mmap(-1, 8192, mmap.MAP_PRIVATE); private_map[:] = b'x' * 8192",
        "private_map.madvise(mmap.MADV_DONTNEED, 0, 4096); private_map[4095:4097]",
    ),
}

FILES = {
    "/tmp": State(
        "os.makedirs('/tmp/d/e'); write_text('/tmp/r.csv', '1,2')\n"
        "os.symlink('r.csv', '/tmp/link')",
        "read_text('/tmp/link'), os.listdir('/tmp/d')",
    ),
    "/dev/shm": State("write_text('/dev/shm/note', 'text')", "read_text('/dev/shm/note')"),
    "reader": State(
        "write_text('lines.txt', ''.join(f'{n}\\n' for n in range(9000)))\n"
        "line_reader = open('lines.txt'); next(line_reader)",
        "sum(map(int, line_reader))",
    ),
    "buffered writer": State(
        "text_writer = open('text.txt', 'w'); text_writer.write('one ')",
        "text_writer.write('two'); text_writer.close(); read_text('text.txt')",
        writes_outside=True,
    ),
    "random access": State(
        "records = open('records', 'w+b'); records.write(b'abcdef'); records.seek(2)",
        "records.write(b'X'); records.seek(0); records.read()",
        writes_outside=True,
    ),
    "unnamed temporary file": State(
        "unnamed = tempfile.TemporaryFile(); unnamed.write(b'abc'); unnamed.seek(1)",
        "unnamed.read()",
    ),
    "named temporary file": State(
        "named = tempfile.NamedTemporaryFile('w'); named.write('one ')\n"
        "temporary_directory = tempfile.TemporaryDirectory()",
        "named.write('two'); named.flush()\n"
        "read_text(named.name), os.listdir(temporary_directory.name)",
        writes_outside=True,
    ),
    "deleted file": State(
        "write_text('deleted', 'content'); deleted = open('deleted'); os.unlink('deleted')",
        "deleted.read()",
    ),
    "memfd": State(
        "memory_file = ctypes.CDLL(None).memfd_create(b'm', 0); os.write(memory_file, b'abc')",
        "os.pread(memory_file, 9, 0)",
    ),
    "directory descriptor": State(
        "os.mkdir('listed'); write_text('listed/a', '')\n"
        "directory = os.open('listed', os.O_RDONLY)",
        "os.listdir(directory)",
    ),
    "file lock": State(
        "locked = open('lock', 'w'); fcntl.flock(locked, fcntl.LOCK_EX)",
        "try: fcntl.flock(open('lock'), fcntl.LOCK_EX | fcntl.LOCK_NB); is_locked = False\n"
        "except BlockingIOError: is_locked = True\nis_locked",
    ),
    "chunked read_csv": State(
        "write_text('rows.csv', 'a\\n' + ''.join(f'{n}\\n' for n in range(90_000)))\n"
        "chunks = pd.read_csv('rows.csv', chunksize=20_000); next(chunks)",
        "[int(chunk.a.sum()) for chunk in chunks]",
    ),
    "ExcelWriter": State(
        "workbook = pd.ExcelWriter('book.xlsx'); pd.Series([1]).to_excel(workbook, sheet_name='a')",
        "pd.Series([2]).to_excel(workbook, sheet_name='b'); workbook.close()\n"
        "{name: sheet.values.tolist() for name, sheet in pd.read_excel('book.xlsx', None).items()}",
        writes_outside=True,
    ),
    "ZipFile": State(
        "archive = zipfile.ZipFile('a.zip', 'w'); archive.writestr('a', 'one')",
        "archive.writestr('b', 'two'); archive.close()\n"
        "list(map(zipfile.ZipFile('a.zip').read, 'ab'))",
        writes_outside=True,
    ),
    "tarfile": State(
        "write_text('member', 'bytes'); tar = tarfile.open('a.tar', 'w'); tar.add('member', 'a')",
        "tar.add('member', 'b'); tar.close(); tar = tarfile.open('a.tar')\n"
        "[(member.name, tar.extractfile(member).read()) for member in tar]",
        writes_outside=True,
    ),
    "gzip writer": State(
        "gzip_writer = gzip.open('a.gz', 'wt'); gzip_writer.write('one ')",
        "gzip_writer.write('two'); gzip_writer.close(); gzip.open('a.gz').read()",
        writes_outside=True,
    ),
    "ParquetWriter": State(
        "import pyarrow as pa, pyarrow.parquet as pq\n"
        "batch = pa.table({'a': [1, 2]})\n"
        "parquet_writer = pq.ParquetWriter('a.parquet', batch.schema)\n"
        "parquet_writer.write_table(batch)",
        "parquet_writer.write_table(batch); parquet_writer.close()\n"
        "pq.read_table('a.parquet').to_pydict()",
        writes_outside=True,
    ),
    "read-only memmap": State(
        "np.save('saved.npy', np.arange(9000)); saved = np.load('saved.npy', mmap_mode='r')",
        "int(saved.sum())",
    ),
    "copy-on-write memmap": State(
        "np.save('base.npy', np.ones(9000)); overlay = np.load('base.npy', mmap_mode='c')\n"
        "overlay[0] = 5",
        "overlay[-1] += 1; float(overlay.sum()), float(np.load('base.npy').sum())",
    ),
    "writable memmap": State(
        "mapped = np.memmap('mapped', 'u1', 'w+', shape=4); mapped[0] = 1",
        "mapped[1] = 2; mapped.flush(); open('mapped', 'rb').read()",
        writes_outside=True,
    ),
    "shared anonymous mapping": State(
        "shared_map = mmap.mmap(-1, 4096); shared_map[:2] = b'ab'", "shared_map[:3]"
    ),
    "SharedMemory": State(
        "segment = shared_memory.SharedMemory(create=True, size=8); segment.buf[0] = 7",
        "attached = shared_memory.SharedMemory(segment.name); attached.buf[1] = 8\n"
        "bytes(segment.buf)",
        writes_outside=True,
    ),
}

DATABASES = {
    "SQLite with detect_types": State(
        "sqlite3.register_converter('day', "
        "lambda text: datetime.date.fromisoformat(text.decode()))\n"
        "typed = sqlite3.connect(':memory:', detect_types=sqlite3.PARSE_DECLTYPES)\n"
        "typed.create_function('twice', 1, lambda n: 2 * n)\n"
        "typed.execute('create table t(d day)')\n"
        "typed.execute(\"insert into t values ('2020-01-02'), ('2021-03-04')\")\n"
        "cursor = typed.execute('select d, twice(2) from t'); cursor.fetchone()",
        "cursor.fetchall(), typed.in_transaction",
    ),
    "SQLite in a transaction": State(
        "pending = sqlite3.connect('pending.db'); pending.execute('create table t(a)')\n"
        "pending.execute('insert into t values (1)')",
        "pending.commit(); sqlite3.connect('pending.db').execute('select * from t').fetchall()",
        writes_outside=True,
    ),
    "SQLite in WAL mode": State(
        "wal = sqlite3.connect('wal.db'); wal.execute('pragma journal_mode=wal')\n"
        "wal.executescript('create table t(a); insert into t values (1)')",
        "wal.executescript('insert into t values (2)')\n"
        "sqlite3.connect('wal.db').execute('select * from t').fetchall()",
        writes_outside=True,
    ),
    "SQLAlchemy": State(
        "import sqlalchemy; engine = sqlalchemy.create_engine('sqlite://')\n"
        "pd.DataFrame({'a': [1, 2]}).to_sql('t', engine, index=False)",
        "pd.read_sql('t', engine).a.tolist()",
    ),
    "DuckDB in memory": State(
        "import duckdb; duckdb.sql('set threads = 3')\n"
        "duckdb.sql('create table t as from range(500000)')",
        "duckdb.sql('insert into t values (1)'); duckdb.sql('select sum(range) from t').fetchall()",
    ),
    "DuckDB on disk": State(
        "warehouse = duckdb.connect('d.duckdb'); warehouse.sql('create table t as from range(9)')",
        "warehouse.sql('insert into t values (1)'); warehouse.close()\n"
        "duckdb.connect('d.duckdb').sql('select count(*) from t').fetchall()",
        writes_outside=True,
    ),
}

THREADS = {
    "thread that waits on a queue": State(
        "requests, responses = queue.Queue(), queue.Queue()\n"
        "def serve_requests():\n"
        "    for index in itertools.count():\n"
        "        responses.put((index, requests.get(), threading.get_native_id()))\n"
        "worker = threading.Thread(target=serve_requests); worker.start()\n"
        "requests.put('a'); responses.get()",
        "requests.put('b'); responses.get(timeout=20) == (1, 'b', worker.native_id)",
    ),
    "sleeping thread": State(
        "sleeper = threading.Timer(9000, print); sleeper.start()",
        "was_alive = sleeper.is_alive(); sleeper.cancel(); sleeper.join(); was_alive",
    ),
    "thread executor": State(
        "local = threading.local(); threads = ThreadPoolExecutor(1)\n"
        "threads.submit(setattr, local, 'value', 4).result()",
        "threads.submit(getattr, local, 'value').result(20), hasattr(local, 'value')",
    ),
    "held locks": State(
        "lock, recursive_lock = threading.Lock(), threading.RLock()\n"
        "lock.acquire(); recursive_lock.acquire()",
        "lock.acquire(False), recursive_lock.acquire(False)",
    ),
    "pthread mutexes that record their owner": State(
        "libc = ctypes.CDLL(None); mutexes = [(ctypes.c_long * 8)() for _ in range(2)]\n"
        "for kind, mutex in enumerate(mutexes, 1):  # Recursive, then error-checking.\n"
        "    attributes = ctypes.byref(ctypes.c_long())\n"
        "    libc.pthread_mutexattr_init(attributes); "
        "libc.pthread_mutexattr_settype(attributes, kind)\n"
        "    libc.pthread_mutex_init(mutex, attributes); libc.pthread_mutex_lock(mutex)",
        "[(libc.pthread_mutex_trylock(mutex), "
        "libc.pthread_mutex_unlock(mutex)) for mutex in mutexes]",
    ),
    "asyncio loop in a thread": State(
        "loop = asyncio.new_event_loop(); threading.Thread(target=loop.run_forever).start()",
        "asyncio.run_coroutine_threadsafe(asyncio.sleep(0.01, 'done'), loop).result(20)",
    ),
    "pending asyncio task": State(
        "inbox = asyncio.Queue(); task = asyncio.ensure_future(inbox.get())\n"
        "await asyncio.sleep(0)",
        "inbox.put_nowait(6); await task",
    ),
    "http.server in a thread": State(
        "write_text('page.txt', 'page')\n"
        "web = http.server.HTTPServer(('127.0.0.1', 0), http.server.SimpleHTTPRequestHandler)\n"
        "threading.Thread(target=web.serve_forever).start()",
        "opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))\n"
        "opener.open(f'http://127.0.0.1:{web.server_port}/page.txt', timeout=20).read()",
    ),
    "process executor": State(
        "processes = ProcessPoolExecutor(1); processes.submit(abs, -1).result()",
        "processes.submit(abs, -2).result(20)",
    ),
    "multiprocessing queue": State(
        "process_queue = multiprocessing.Queue(); process_queue.put(1)\n"
        "process_queue._reader.poll(20)",
        "process_queue.put(2); process_queue.get(timeout=20), process_queue.get(timeout=20)",
        writes_outside=True,
    ),
}

LIBRARIES = {
    "statsmodels formula": State(
        "import statsmodels.formula.api as smf\n"
        "observations = pd.DataFrame({'x': [1., 2, 3, 4], 'y': [2., 4, 7, 8]})\n"
        "fit = smf.ols('y ~ center(x)', observations).fit(); observations['x'] *= 100",
        "fit.predict({'x': [3.]}).round(6).tolist()",
    ),
    "scikit-learn configuration": State(
        "import sklearn; sklearn.set_config(transform_output='pandas')",
        "from sklearn.preprocessing import StandardScaler\n"
        "type(StandardScaler().fit_transform([[1], [2]])).__name__",
    ),
    "OpenMP": State(
        "import threadpoolctl; from sklearn.cluster import KMeans\n"
        "threadpoolctl.threadpool_limits(2)\n"
        "points = np.repeat([[0.], [9.]], 2000, axis=0); KMeans(2, n_init=1).fit(points)",
        "sorted(KMeans(2, n_init=1, "
        "random_state=0).fit(points).cluster_centers_.round().ravel().tolist())",
    ),
    "BLAS": State(
        "matrix = np.ones((400, 400)); matrix @ matrix", "float((matrix @ matrix).sum())"
    ),
    "polars": State(
        "import polars as pl\n"
        "query = pl.LazyFrame({'k': [1, 2] * 50_000, "
        "'v': 1}).group_by('k').agg(pl.col('v').sum())\n"
        "query.collect().write_parquet('polars.parquet')\n"
        "pl.scan_parquet('polars.parquet').collect()",
        "query.sort('k').collect().rows(), pl.scan_parquet('polars.parquet').collect().height",
    ),
    "matplotlib": State(
        "import matplotlib; from matplotlib.figure import Figure\n"
        "matplotlib.rcParams['lines.linewidth'] = 7; figure = Figure((1, 1)); axes = figure.gca()\n"
        "axes.set_title('a'); figure.savefig(io.BytesIO())",
        "axes.set_title('bcd'); axes.plot([1, 2]); png = io.BytesIO(); figure.savefig(png)\n"
        "hashlib.sha256(png.getvalue()).hexdigest()",
    ),
}

STATES = {
    # First, because the other states use relative paths.
    "working directory": State("os.mkdir('output'); os.chdir('output')", "os.getcwd()"),
    **OBJECTS,
    **INTERPRETER,
    **PROCESS,
    **FILES,
    **DATABASES,
    **THREADS,
    **LIBRARIES,
}

# These have a session of their own, because the patches apply to the whole process.
GEVENT_STATES = {
    "gevent's patch_all": State(
        "import gevent.monkey, gevent.queue; gevent.monkey.patch_all()",
        "time.sleep(0.01); gevent.monkey.is_module_patched('socket')",
    ),
    "suspended greenlet": State(
        "mailbox = gevent.queue.Queue(); greenlet = gevent.spawn(mailbox.get); gevent.sleep(0)",
        "mailbox.put(3); greenlet.get(timeout=20)",
    ),
    "patched thread": State(
        "release = threading.Event(); patched = threading.Thread(target=release.wait)\n"
        "patched.start()",
        "was_alive = patched.is_alive(); release.set(); patched.join(20)\n"
        "was_alive, patched.is_alive()",
    ),
    "gevent's thread pool": State(
        "gevent.get_hub().threadpool.apply(abs, (-1,))",
        "gevent.get_hub().threadpool.apply(abs, (-2,))",
    ),
}
