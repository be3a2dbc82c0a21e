"""The kernel's fast paths give the same results as the IPython code that they skip."""

import pytest
from harness import get_displays

COMPARE_WITH_STOCK = r"""
import random
from IPython.core.inputtransformer2 import TransformerManager
from cellblock_kernel.kernel.source import split_lines

patched, stock = get_ipython().input_transformer_manager, TransformerManager()
tokens = [*"xxx1==%!?,;/()#'\n\n\r \t\f", "\\\n", "'''", "ls", "if x:\n "]
generator, changed_count = random.Random(1), 0
for _ in range(3000):
    lines = split_lines("".join(generator.choices(tokens, k=generator.randint(1, 7))) + "\n")
    try:
        expected = stock.do_token_transforms(lines)
    except Exception:
        continue
    assert patched.do_token_transforms(lines) == expected, lines
    changed_count += expected != lines
changed_count
"""


def test_special_syntax_is_found_wherever_ipython_finds_it(session):
    assert int(session.value(COMPARE_WITH_STOCK)) > 500


@pytest.mark.parametrize(
    "register",
    [
        "html.for_type(int, bold)",
        "html.for_type(object, bold)",
        "html.for_type_by_name('builtins', 'int', bold)",
        "html.singleton_printers[id(7)] = bold",
        "formatter.mimebundle_formatter.for_type(int, lambda n: {'text/html': bold(n)})",
        "formatter.formatters['text/html'] = bold",
    ],
)
def test_a_plain_value_takes_a_registered_format(session, register):
    session.run(
        "formatter = get_ipython().display_formatter; html = formatter.formatters['text/html']\n"
        "bold = lambda value: f'<b>{value}</b>'"
    )
    assert [each["type"] for each in session.run("7")["results"]] == ["text/plain"]
    session.run(f"{register};")
    assert get_displays(session.run("7"), "text/html") == ["<b>7</b>"]


def test_a_new_session_has_no_result_from_the_warm_up(session):
    assert session.value("_") == "''"
