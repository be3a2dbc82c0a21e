"""Each figure comes back once, with every script drawn in real glyphs."""

import base64
import io
import json

import pytest
from harness import get_displays
from PIL import Image

PYPLOT = "import matplotlib, matplotlib.pyplot as plt, pandas as pd\n"
PLOTLY = "application/vnd.plotly.v1+json"


def get_images(result):
    assert result["stderr"] == ""
    return [
        Image.open(io.BytesIO(base64.b64decode(data))) for data in get_displays(result, "image/png")
    ]


@pytest.mark.parametrize(
    ("code", "count"),
    [
        ("import pandas as pd; pd.Series([3,1,2]).plot();", 1),
        (PYPLOT + "plt.plot([1]); plt.show()", 1),
        (PYPLOT + "fig, ax = plt.subplots(); ax.plot([1]); fig", 1),
        (PYPLOT + "fig, ax = plt.subplots(); fig.show()", 1),
        (PYPLOT + "for i in range(2): plt.figure(); plt.plot([i])", 2),
        (PYPLOT + "plt.plot([1]); plt.savefig('a.png'); plt.close()", 0),
        ("%matplotlib inline\n" + PYPLOT + "plt.plot([1]);", 1),
        ("import seaborn as sns; sns.catplot(x=['a', 'b'], y=[1, 2], kind='bar');", 1),
        ("from PIL import Image; Image.new('RGB', (9, 9))", 1),
        ("from PIL import Image; Image.new('RGB', (9, 9)).show()", 1),
    ],
)
def test_each_figure_is_one_image(session, code, count):
    assert len(get_images(session.run(code))) == count
    assert get_images(session.run("pass")) == []


@pytest.mark.parametrize("switch", ["matplotlib.use('Agg')", "plt.switch_backend('TkAgg')"])
def test_another_backend_still_shows_figures(session, switch):
    assert len(get_images(session.run(f"{PYPLOT}{switch}\nplt.plot([1]); plt.show()"))) == 1
    assert len(get_images(session.run("plt.plot([2]); plt.show()"))) == 1
    assert len(get_images(session.run("plt.plot([3]);"))) == 1
    assert get_images(session.run("pass")) == []


@pytest.mark.parametrize(
    ("backend", "cells"),
    [
        ("Agg", ["plt.show(); plt.savefig('o.png')"]),
        ("Agg", ["plt.show()", "plt.savefig('o.png')"]),
        ("Agg", ["", "plt.gcf().savefig('o.png')"]),
        ("pdf", ["plt.savefig('o.png'); plt.show()"]),
        ("inline", ["plt.show(); plt.savefig('o.png')"]),
        ("TkAgg", ["plt.show(); plt.tight_layout(); plt.savefig('o.png'); plt.close()"]),
    ],
)
def test_a_figure_is_displayed_once_and_saved(session, backend, cells):
    draw = f"{PYPLOT}matplotlib.use({backend!r}); plt.bar([0], [1], color='red')\n"
    results = [session.run(code) for code in [draw + cells[0], *cells[1:], "pass"]]
    assert sum(len(get_images(result)) for result in results) == 1
    saved = Image.open(io.BytesIO(session.download("o.png")))
    assert saved.getpixel((320, 240)) == (255, 0, 0, 255)


@pytest.mark.parametrize("env", [{}, {"PYTHONHASHSEED": "1"}], ids=["forked", "cold"])
def test_an_uploaded_matplotlibrc_takes_effect(server, env):
    with server.session(env=env) as session:
        session.run(PYPLOT + "plt.rc('font', size=20)")
        session.upload("matplotlibrc", b"lines.linewidth: 7\nfont.size: 5\nbackend: TkAgg")
        assert session.value("plt.rcParams['lines.linewidth'], plt.rcParams['font.size']") == (
            "(7.0, 20.0)"
        )
        assert len(get_images(session.run("plt.plot([1]);"))) == 1


def test_a_file_backend_can_be_selected_before_pyplot_is_imported(server):
    with server.session(env={"PYTHONHASHSEED": "1"}) as session:
        code = "import matplotlib; matplotlib.use('Agg')\n" + PYPLOT + "plt.plot([1]); plt.show()"
        assert len(get_images(session.run(code))) == 1
        assert session.value("matplotlib.get_backend(), plt.get_fignums()") == "('Agg', [1])"


def test_cjk_text_has_glyphs_on_an_untested_matplotlib_version(server):
    with server.session(env={"PYTHONHASHSEED": "1"}) as session:
        session.run("import matplotlib; matplotlib.__version__ = '99.0.0'\n" + PYPLOT)
        assert len(get_images(session.run("plt.plot([1]); plt.title('月 売 매');"))) == 1
        code = "from cellblock_kernel.patches import import_hooks; import_hooks.skipped_patches"
        assert "layout_cache" in session.value(code)


def test_plotly_sends_its_json_and_no_script(session):
    session.run("import plotly.graph_objects as go; figure = go.Figure(go.Bar(y=[1, 2]))")
    for code in ("figure.show()", "figure", "figure.show(renderer='notebook')"):
        result = session.run(code)
        assert [chart["data"][0]["y"] for chart in get_displays(result, PLOTLY)] == [[1, 2]]
        assert len(json.dumps(result)) < 50_000


@pytest.mark.parametrize(
    "style",
    [
        "",
        "plt.rcParams['font.sans-serif'] = ['SimHei']",
        "plt.rcParams['font.family'] = 'Microsoft YaHei'",
        "import seaborn as sns; sns.set_theme()",
        "plt.style.use('ggplot'); plt.rc('font', family='serif', weight='bold')",
    ],
)
def test_cjk_text_has_real_glyphs(session, style):
    session.run(PYPLOT + style)
    # matplotlib warns on stderr about each missing glyph, including the axis's minus sign.
    assert get_images(session.run("plt.plot([-1, 1]); plt.title('月度收入 売上 매출 $x^2$');"))
    drawn = session.run(
        "for text in '月収매': plt.figure(figsize=(1, 1)).text(0, 0, text); plt.axis('off')"
    )
    assert len({image.tobytes() for image in get_images(drawn)}) == 3


@pytest.mark.parametrize("file", ["C:/Windows/Fonts/simhei.ttf", "arial.ttf"])
def test_a_common_font_file_that_is_missing_is_substituted(session, file):
    code = f"from PIL import ImageFont; ImageFont.truetype({file!r}, 20).getname()[0]"
    assert session.value(code) == "'Noto Sans CJK SC'"


def test_only_exact_well_known_font_names_are_substituted(session):
    session.run(PYPLOT + "from PIL import ImageFont")
    for file in ("msyhbd.ttc", "NotoSansCJKjp-Regular.otf", "calibrib.ttf"):
        assert "Noto" in session.value(f"ImageFont.truetype('fonts/{file}').getname()[0]")
    for file in ("arial_narow.ttf", "simhei2.ttf", "Municipaget.ttf"):
        assert session.execute(f"ImageFont.truetype({file!r})")["error"]["name"] == "OSError"
    for style in ("family='SimHie'", "family='serif'"):
        code = f"plt.rc('font', serif=['SimHie']); plt.title('a', {style});"
        assert "SimHie" in session.run(code)["stderr"]


def test_pillow_and_scripts_draw_cjk_too(session):
    result = session.run(
        "from PIL import Image, ImageDraw\n"
        "for text in '月収매':\n"
        "    image = Image.new('L', (20, 20)); ImageDraw.Draw(image).text((0, 0), text, 255)\n"
        "    display(image)"
    )
    assert len({image.tobytes() for image in get_images(result)}) == 3
    session.upload("chart.py", (PYPLOT + "plt.title('月 売 매'); plt.savefig('a.png')").encode())
    result = session.run("!python chart.py")
    assert (result["stderr"], [file["path"] for file in result["files"]]) == ("", ["a.png"])


@pytest.mark.parametrize(
    "draw",
    [
        "frame.plot(title='first')",
        "frame.plot.bar(ylabel='体重', stacked=True)",
        "frame.plot.barh().legend(loc='center left', bbox_to_anchor=(1, 0.5))",
        "frame.set_index(pd.date_range('2020', periods=3)).plot(secondary_y='b')",
        "(frame * 1e9).plot(subplots=True, title='both', logx=True)",
        "frame.hist()",
        "frame.plot.box(); plt.text(2.4, 9, 'outside'); plt.gca().set_aspect(0.2)",
        "plt.plot([1e7, 3e7]); plt.title('offset', loc='left'); plt.gca().xaxis.tick_top()",
        "one = plt.ScalarFormatter(); left, right = plt.subplots(1, 2)[1]; left.plot([1e9, 2e9])\n"
        "left.yaxis.set_major_formatter(one); right.yaxis.set_major_formatter(one)",
        "right = plt.subplots(1, 2, sharey=True)[1][1]; right.set_aspect('equal', 'datalim')",
        "plt.hist([1, 2, 2]); plt.xlabel('word ' * 40, wrap=True)",
        "frame.plot.scatter('a', 'b', c='a')",
    ],
)
def test_a_chart_is_cropped_exactly_as_matplotlib_crops_it(session, draw):
    session.run(
        "import io, base64, pandas as pd, matplotlib.pyplot as plt\n"
        "frame = pd.DataFrame({'a': [3, 1, 2], 'b': [1, 5, 4]})"
    )
    [displayed] = get_displays(session.run(f"{draw};"), "image/png")
    saved = session.run(
        f"{draw}; file = io.BytesIO(); plt.savefig(file, bbox_inches='tight'); plt.close()\n"
        "print(base64.b64encode(file.getvalue()).decode())"
    )
    assert displayed == saved["stdout"].strip()
