"""The cells of the differential test. They run in this order, in one kernel of each kind."""

from typing import NamedTuple


class Difference(NamedTuple):
    """A cell whose result deliberately differs from a stock kernel's."""

    code: str
    expected_text: str
    """A part of Cellblock's result that the stock result lacks."""
    documentation: str
    """A phrase in the list of differences in docs/results.md."""


FILES = {
    "matplotlibrc": "lines.linewidth: 7\naxes.facecolor: yellow\n",
    "script.py": "import sys\nfrom_script = 5\nprint(sys.argv[1:])\n",
    "failing.py": "1/0\n",
    "notes.txt": "first\nsecond\n",
    "extension.py": "def load_ipython_extension(shell): print('loaded')\n"
    "def unload_ipython_extension(shell): print('unloaded')\n",
}

HISTORY = [
    "print(repr(_), repr(__), repr(___), Out, In)",
    "6 * 7",
    "'text'",
    "[1.5, {'a': (None,)}]",
    "print(_, __, ___, Out[2], _3, _oh[4], sorted(Out))",
    "print(In[2], _i, _ii, _iii, _i3, _ih[4], _dh, len(In))",
    "'hidden';",
    "_",
    "_ = 'mine'\n1",
    "print(_); del _",
    "import numpy as np, pandas as pd\npd.DataFrame({'a': [1, 2], 'b': ['x', 'y']})",
    "np.arange(3)",
    "pass",
    "print(Out[11], __, _12)",
    "def triple(x): return 3 * x\n"
    "import dill; dill.dump_module('session.pkl'); del triple\n"
    "print(dill.load_module_asdict('session.pkl')['triple'].__name__)",
    "large = np.ones(10**6); large",
    "print(_.sum(), Out[16] is large)",
    "get_ipython().last_execution_succeeded, get_ipython().execution_count",
    "sorted(name for name in dir() if not name[-1].isdigit())",
]

MAGICS = [
    "%alias greet echo hello %s\n%greet you\n%unalias greet",
    "%alias_magic -l where pwd\n%where",
    "%autoawait asyncio\n%autoawait",
    "%autocall 1",
    "%autocall 0",
    "%automagic 0\n%automagic 1",
    "pwd",
    "%pwd",
    "%autosave 0",
    "%mkdir sub\n%cp notes.txt sub/a.txt\n%mv sub/a.txt sub/b.txt\n%ls sub\n%cat sub/b.txt",
    "%bookmark mark sub\n%cd -b mark\n%cd -\n%dhist",
    "%pushd sub\n%dirs\n%popd",
    *(f"%{name} sub > /dev/null\n_exit_code" for name in ("ll", "lf", "lk", "ldir", "lx")),
    "%rm sub/b.txt\n%rmdir sub",
    "%code_wrap --list",
    "%%code_wrap wrapper\nprint('before')\n__code__\n__ret__",
    "1 + 1",
    "%code_wrap --remove wrapper",
    "%colors nocolor\n%colors neutral",
    "%config InteractiveShell.ast_node_interactivity = 'all'",
    "1\n2",
    "%config InteractiveShell.ast_node_interactivity = 'last_expr'",
    "%doctest_mode\n%doctest_mode",
    "%edit script.py",
    "%ed script.py",
    "%env COLOR=red\n%set_env SIZE 3\n!echo $COLOR $SIZE",
    "%env COLOR",
    "%gui",
    "%history -n -o 2-4\n%hist -l 2\n%history -g hidde[n]",
    "%less notes.txt",
    "%more notes.txt",
    "%load script.py\n%loadpy script.py",
    "%load_ext extension\n%reload_ext extension\n%unload_ext extension",
    "%load_ext autoreload\n%autoreload 2\n%aimport\n%autoreload 0",
    "%logstart -o log.py",
    "'logged'",
    "%logoff\n%logon\n%logstate\n%logstop\nprint(open('log.py').read()[-80:])",
    "listing = %lsmagic\nprint('%timeit' in str(listing), '%%bash' in str(listing))",
    "%macro answer 3",
    "answer",
    "%magic -brief",
    "%notebook history.ipynb\nimport nbformat\n"
    "[cell.source for cell in nbformat.read('history.ipynb', 4).cells[:4]]",
    "%page 'paged'",
    "%pdb 0",
    "def double(x, y=2):\n    'Doubles x.'\n    return x * y",
    "%pdef double",
    "%pdoc double",
    "%pfile extension.py",
    "%pinfo double",
    "%pinfo2 double",
    "double?",
    "%psource double",
    "%psearch doub*",
    "%pprint\n%pprint",
    "%precision 2\n1 / 3",
    "%precision",
    "stats = %prun -q -r double(1)\nstats.total_calls > 0",
    "%%prun -q\nprofiled = 1",
    "%pycat script.py",
    "%quickref",
    "%recall 3\n%rep 3",
    "%rerun 3",
    "%run script.py a b\nfrom_script",
    "%run -i script.py",
    "%save -f saved.py 3-4",
    "%sc captured=echo a\ncaptured",
    "%sx echo a",
    "%system echo a",
    "%%sx\necho a",
    "%%system\necho a",
    "%%!\necho a",
    "stored = [1]\n%store stored\ndel stored\n%store -r\n%store\nstored",
    "%time double(2)",
    "%%time\ndouble(3)",
    "timing = %timeit -q -o -n1 -r1 double(1)\ntiming.loops",
    "%%timeit -q -n1 -r1\ndouble(1)",
    "%who int list\n%whos int list\n%who_ls function",
    "doomed = [1]; alias = doomed\n%xdel doomed\n'alias' in dir()",
    "%reset_selective -f ^stored$\n'stored' in dir()",
    "%xmode Minimal",
    "1/0",
    "%xmode Context",
    "%%bash\necho out; echo err >&2",
    "%%bash\nexit 3",
    "%%sh\necho a",
    "%%script cat\ntext",
    "%%python\nprint(1)",
    "%%python3\nprint(3)",
    "%%script --bg sleep 30\n.",
    "%killbgscripts",
    "%%capture output\nprint('a'); display(1)\n!echo b",
    "output.stdout.split(), output.outputs[0].data",
    "%%html\n<b>a</b>",
    "%%HTML\n<b>a</b>",
    "%%javascript\n1",
    "%%js\n1",
    "%%latex\n$x$",
    "%%markdown\n# a",
    "%%svg\n<svg xmlns='http://www.w3.org/2000/svg'/>",
    "%%SVG\n<svg xmlns='http://www.w3.org/2000/svg'/>",
    "%%writefile written.txt\na",
    "%%file -a written.txt\nb",
]

_FIGURE_DIGEST = "hashlib.sha256(plt.imread('out.png').tobytes()).hexdigest()"

DISPLAY = [
    "from IPython.display import *\ndisplay(HTML('<b>a</b>'), Markdown('a'), JSON({'a': 1}))",
    "handle = display('first', display_id=True); handle.update('second')",
    "print('a', flush=True); clear_output(); print('b')",
    "class Rich:\n"
    "    def __repr__(self): return 'rich'\n"
    "    def _repr_html_(self): return '<i>a</i>'\n"
    "    def _repr_mimebundle_(self, **_): return {'text/csv': 'a'}\n"
    "Rich()",
    "class Custom:\n    def _ipython_display_(self): print('custom')\nCustom()",
    "class Pretty:\n    def _repr_pretty_(self, printer, cycle): printer.text('p')\n[Pretty()]",
    "html = get_ipython().display_formatter.formatters['text/html']\n"
    "html.for_type(int, lambda number: f'<b>{number}</b>')\n7",
    "html.pop(int);",
    "import sys; sys.displayhook(5)",
    "hook = lambda message: print(message['content']['data'])\n"
    "get_ipython().display_pub.register_hook(hook); display(1)\n"
    "get_ipython().display_pub.unregister_hook(hook)",
    "get_ipython().displayhook.register_hook(hook)\n2",
    "get_ipython().displayhook.unregister_hook(hook)",
    "events = []\n"
    "for name in ('pre_execute', 'pre_run_cell', 'post_execute', 'post_run_cell'):\n"
    "    get_ipython().events.register(name, lambda *_, e=events, n=name: e.append(n))",
    "print(events)",
    "import ipywidgets; ipywidgets.IntSlider(3)",
    "import hashlib, matplotlib, matplotlib.pyplot as plt\nplt.plot([1, 3, 2])",
    "plt.rcParams['lines.linewidth'], matplotlib.is_interactive()",
    "plt.bar(['a', 'b'], [1, 2]); plt.show(); plt.imshow([[1, 2]]); plt.colorbar();",
    "pd.DataFrame({'a': [1, 3]}).plot(title='$x^2$');",
    "plt.title('a', family='Misspelt Sans');",
    "plt.title('a', family='Misspelt Sans');",
    "%config InlineBackend.figure_formats = ['retina']\nplt.plot([1]);",
    "%config InlineBackend.figure_formats = ['png']",
    "matplotlib.use('Agg'); print(matplotlib.get_backend())\n"
    f"plt.plot([1, 2]); plt.savefig('out.png'); plt.close(); {_FIGURE_DIGEST}",
    Difference("plt.plot([2, 1]); plt.show()", "image/png", "file backend"),
    f"plt.savefig('out.png'); {_FIGURE_DIGEST}",
    f"plt.gcf().savefig('out.png', dpi=50); {_FIGURE_DIGEST}",
    "plt.close('all')",
    "%matplotlib inline\nplt.plot([3, 1]);",
    "from PIL import ImageFont; ImageFont.truetype('fonts/Typo.ttf')",
    "ImageFont.truetype('fonts/TimesSquare.ttf')",
    "ImageFont.truetype('fonts/Tipagrafia.ttf')",
]

KERNEL = [
    "import ipykernel, os\npath = ipykernel.get_connection_file()\n"
    "os.path.exists(path), path == ipykernel.get_connection_file()",
    "{'ip', 'key', 'shell_port', 'transport'} <= ipykernel.get_connection_info(unpack=True).keys()",
    "ipykernel.write_connection_file('connection.json', shell_port=1)[1]['shell_port']",
    "%%capture info\n%connect_info",
    "'shell_port' in info.stdout, info.stderr",
    "from ipykernel.kernelapp import IPKernelApp\n"
    "IPKernelApp.instance().kernel is get_ipython().kernel",
    "get_ipython().kernel.get_parent()['header']['msg_type']",
    "type(get_ipython()).__name__, 'zmqshell' in str(type(get_ipython()))",
    "'IPKernelApp' in get_ipython().config",
    "import __main__; type(__main__), __main__.__spec__, vars(__main__) is globals()",
    "import comm; link = comm.create_comm(target_name='test'); link.send({}); link.close()",
    "def catch():\n"
    "    try: 1/0\n"
    "    except ZeroDivisionError as error: yield error\n"
    "    yield from (1, 2)\n"
    "items = catch(); caught = next(items)",
    "raise caught",
    "list(items)",
    "def fail(): local = 1; 1/0\ntry: fail()\nexcept Exception as error: saved = error; raise",
    "saved.__traceback__.tb_next.tb_next.tb_frame.f_locals",
    "x = (1,",
    "import asyncio\nawait asyncio.sleep(0, 'awaited')",
    "from contextvars import ContextVar\nunit = ContextVar('unit')",
    "token = unit.set(await asyncio.sleep(0, 'kg'))",
    "unit.get('unset')",
    "import warnings; warnings.warn('careful')",
    "lines = !echo a; echo b\nlines.n",
    "!exit 3",
    "_exit_code",
    "%config InteractiveShell.system_raise_on_error = True\n!exit 3",
    "%config InteractiveShell.system_raise_on_error = False",
    "input()",
]

DIFFERENCES = [
    Difference("sys.exit(0)", "'status': 'ok'", "`sys.exit(0)`"),
    Difference(
        "task = asyncio.sleep(0, 'ran')\ntry: print(asyncio.run(task))\nfinally: task.close()",
        "'stdout': 'ran",
        "`asyncio.run()`",
    ),
    "large",
    "pass",
    Difference("max(Out) == len(In) - 3", "False", "`Out`"),
    Difference("!echo a >&2", "'stderr': ['a']", "standard error"),
    Difference("%subshell", "does not support", "subshells"),
    Difference("%%capture\n1/0", "'status': 'error'", "`%%capture`"),
    Difference("%run failing.py", "'status': 'error'", "`%run`"),
    Difference("%missing_magic", "('UsageError'", "`UsageError`"),
    "1/0",
    Difference("%tb", "'error': None", "does not fail the cell"),
    Difference(
        "class Broken:\n"
        "    def __repr__(self): return 'broken'\n"
        "    def _repr_html_(self): 1/0\n"
        "Broken()",
        "'status': 'ok'",
        "does not fail the cell",
    ),
    Difference("pd.get_option('display.max_columns')", "200", "200 columns"),
    Difference(
        "plt.plot([1]); plt.show(); plt.savefig('out.png'); int(plt.imread('out.png').min())",
        "'text/plain': '0'",
        "blank image",
    ),
]

# These replace or clear the namespace, so they come last.
FINAL = [
    "%pylab --no-import-all inline",
    "%rehashx",
    "Out.clear(); 1",
    "%reset -f out in\nlen(Out)",
    "%reset -f\n[name for name in dir() if name[0] != '_']",
]

CELLS = [*HISTORY, *MAGICS, *DISPLAY, *KERNEL, *DIFFERENCES, *FINAL]

EXCLUDED_MAGICS = {
    **dict.fromkeys(("%debug", "%%debug"), "needs a frontend for its input"),
    **dict.fromkeys(("%pip", "%uv"), "is replaced, and tested in test_packages.py"),
    **dict.fromkeys(("%conda", "%mamba", "%micromamba"), "needs a conda environment"),
    **dict.fromkeys(("%%perl", "%%pypy", "%%python2", "%%ruby"), "needs a host program"),
    **dict.fromkeys(("%clear", "%man"), "needs a terminal and a host program"),
    "%pastebin": "needs the internet",
    "%qtconsole": "needs a display",
}
