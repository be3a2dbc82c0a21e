"""Variables can be inspected without running the user's code."""

from harness import get_error_message


def get_variables(session):
    return {entry["name"]: entry for entry in session.json("GET", "/variables")["variables"]}


def test_each_variable_has_a_type_a_size_and_a_summary(session):
    session.run(
        "import numpy as np, pandas as pd\n"
        "frame = pd.DataFrame({'a': [1, 2], 'b': [0.5, None]})\n"
        "array = np.zeros((2, 3)); word = 'hi'; lazy = (i for i in range(3))"
    )
    variables = get_variables(session)
    assert list(variables) == ["frame", "array", "word", "lazy"]
    assert variables["frame"]["type"] == "pandas.DataFrame"
    assert variables["frame"]["summary"] == "2 rows x 2 columns (a: int64, b: float64)"
    assert (variables["array"]["bytes"], variables["word"]["summary"]) == (48, "'hi'")
    assert 0 < variables["lazy"]["bytes"] < 1000


def test_a_frames_rows_come_in_pages(session):
    session.run(
        "import pandas as pd\n"
        "表 = pd.DataFrame({'day': pd.date_range('2020', periods=3), 'x': [1.5, None, 2]})"
    )
    page = session.json("GET", "/variables/表?limit=2")
    assert [column["name"] for column in page["schema"]] == ["day", "x"]
    assert page["rows"] == [["2020-01-01T00:00:00", 1.5], ["2020-01-02T00:00:00", None]]
    last = session.json("GET", f"/variables/表?offset={page['next_offset']}")
    assert (len(last["rows"]), last["next_offset"], last["total_rows"]) == (1, None, 3)
    assert "missing" in get_error_message(session.call("GET", "/variables/missing"), 404)


def test_inspection_has_no_side_effects(session):
    session.run(
        "calls = []\n"
        "class Recorder:\n"
        "    def __repr__(self): calls.append('repr')\n"
        "    def __len__(self): calls.append('len')\n"
        "    def __getattr__(self, name): calls.append(name)\n"
        "recorder = Recorder(); nested = [recorder]; lazy = iter([1]); 42"
    )
    assert get_variables(session)["recorder"]["type"] == "Recorder"
    session.json("GET", "/variables/nested")
    assert session.value("calls, next(lazy), _") == "([], 1, 42)"
    executions = session.json("GET", "/executions")["executions"]
    assert [execution["execution_count"] for execution in executions] == [1, 2]


def test_a_truncated_list_counts_the_omitted_variables(session):
    session.run("globals().update({f'v{i}': i for i in range(10005)})")
    assert get_variables(session)["..."]["summary"].startswith("5 more variables")
    assert session.json("GET", "/variables/v10004")["summary"] == "10004"
