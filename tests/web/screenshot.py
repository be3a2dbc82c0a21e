"""Takes docs/images/page.png: `PYTHONPATH=tests python tests/web/screenshot.py`."""

from conftest import CHROMIUM_FLAGS
from harness import ROOT, Server, requires_tool
from playwright.sync_api import expect, sync_playwright

CELLS = [
    """import pandas as pd, plotly.express as px
world = pd.read_csv("gapminder.csv")
latest = world[world.year == 2007]""",
    """summary = latest.groupby("continent")[["lifeExp", "gdpPercap"]].median().round(1)
summary.to_excel("continents.xlsx")
summary.T""",
    """px.scatter(latest, x="gdpPercap", y="lifeExp", size="pop", color="continent",
           log_x=True, size_max=44, height=320, template="plotly_white"
).update_layout(margin=dict(t=8, b=0, l=0), xaxis_dtick=1, font_family="Inter")""",
]


def create_example_session(server):
    with server.session() as source:
        source.run("import plotly.data; plotly.data.gapminder().to_csv('data.csv', index=False)")
        data = source.download("data.csv")
    session = server.session(metadata={"name": "Income and life expectancy"})
    session.upload("gapminder.csv", data)
    for code in CELLS:
        session.run(code, metadata={"by": "agent"})
    return session


def main():
    with Server() as server, sync_playwright() as playwright:
        session = create_example_session(server)
        # An emulated scale factor does not apply to sandboxed iframes, which would be blurred.
        flags = [*CHROMIUM_FLAGS, "--force-device-scale-factor=2"]
        browser = playwright.chromium.launch(executable_path=requires_tool("chromium"), args=flags)
        page = browser.new_page(viewport={"width": 1240, "height": 904}, device_scale_factor=2)
        page.goto(f"{server.url}/#/sessions/{session.id}")
        page.get_by_label("Token").fill(server.token)
        page.keyboard.press("Enter")
        expect(page.frame_locator("iframe.plotly").locator(".legend")).to_be_visible(timeout=60_000)
        page.get_by_label("Code").fill('latest.nlargest(5, "lifeExp")')
        page.wait_for_timeout(3000)
        page.screenshot(path=ROOT / "docs/images/page.png")


if __name__ == "__main__":
    main()
