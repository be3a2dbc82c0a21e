import re

from harness import ROOT, Server


def test_the_server_starts_with_the_documented_configuration():
    manual = (ROOT / "docs/configuration.md").read_text()
    with Server(config=re.search(r"```toml\n(.*?)```", manual, re.DOTALL)[1]) as server:
        assert server.session().value("1+1") == "2"
