"""The HTML report in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
OFFLINE = "--disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"
RESULT = Path(__file__).parents[1] / "fixtures/bench-1.json"
USER = """<script>
const tree = document.querySelector(".tree"), shown = (depth) =>
  [...tree.querySelectorAll(`[data-depth="${depth}"]`)].filter((row) => row.offsetHeight);
const times = (depth) => shown(depth).map((row) => JSON.parse(row.dataset.keys)[1]);
const seen = { closed: shown(2).length };
tree.querySelectorAll("th button")[1].click();
shown(1)[0].querySelector("button").click();
Object.assign(seen, { layers: times(1), modules: times(2), requests: performance.getEntriesByType("resource").length });
seen.charts = [...document.querySelectorAll("figure")].filter((f) => f.querySelector("circle, rect").getBBox().width)
  .map((f) => f.firstElementChild.textContent);
document.title = JSON.stringify(seen);
</script></body>"""


@pytest.mark.skipif(not BROWSER, reason="no Chromium is installed")
def test_the_page_draws_sorts_and_unfolds(cli, tmp_path):
    cli("report", RESULT, RESULT, "--output", "report.html")
    page = tmp_path / "report.html"
    page.write_text(page.read_text().replace("</body>", USER))
    flags = ["--headless", "--disable-gpu", *OFFLINE.split(), f"--user-data-dir={tmp_path / 'profile'}"]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
    dom = subprocess.run(
        [BROWSER, *flags, "--dump-dom", page.as_uri()], capture_output=True, text=True, timeout=120
    ).stdout
    seen = json.loads(html.unescape(re.search("<title>(.*?)</title>", dom)[1]))
    assert (seen["closed"], seen["requests"]) == (0, 0)
    for times in (seen["layers"], seen["modules"]):
        assert len(times) > 2
        assert times == sorted(times, reverse=True)
    assert {"roofline", "decode tokens/s by batch"} <= set(seen["charts"])
    assert "Comparison" in dom
