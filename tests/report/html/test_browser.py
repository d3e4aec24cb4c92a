import html
import json
import re
import shutil
import subprocess
import sys

import pytest
from report_cases import judged, one_zero_sign, wrong_rope_base

from cacheoracle.report.html import write_html

pytestmark = pytest.mark.browser

# The sandbox cannot start for root, nor where AppArmor bars user namespaces, as on Ubuntu 24.04. The pages are our own.
FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--no-sandbox"),
]
DARK = "--blink-settings=preferredColorScheme=0"

# The report allows no script, so another local page frames it and measures what the browser made of it.
INSPECTOR = """<!doctype html><pre></pre><iframe src="report.html" width="WIDTH" height="900"></iframe><script>
onload = () => {
  const view = frames[0], page = view.document, all = (selector) => [...page.querySelectorAll(selector)];
  document.querySelector("pre").textContent = JSON.stringify({
    headline: page.querySelector("h1").innerText,
    cause: page.querySelector(".cause h2").innerText,
    background: view.getComputedStyle(page.body).backgroundColor,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    fetched: view.performance.getEntriesByType("resource").length,
    pictures: all("svg").map((svg) => svg.getBoundingClientRect().height),
    fills: [...new Set(all(".cells path").map((path) => view.getComputedStyle(path).fill))],
    marked: all(".field b").length,
  });
};
</script>"""


def opened(result, folder, width, *flags):
    write_html(result, folder / "report.html")
    (inspector := folder / "inspector.html").write_text(INSPECTOR.replace("WIDTH", str(width)))
    options = [*FLAGS, *flags, f"--user-data-dir={folder / 'profile'}", "--allow-file-access-from-files", "--dump-dom"]
    ran = subprocess.run(["chromium", *options, inspector.as_uri()], capture_output=True, text=True, timeout=120)
    measured = re.search("<pre>(.+?)</pre>", ran.stdout)
    assert measured, ran.stderr
    seen = json.loads(html.unescape(measured[1]))
    assert (seen["overflow"], seen["fetched"]) == (0, 0)
    assert min(seen["pictures"]) > 50
    assert "rgb(0, 0, 0)" not in seen["fills"]  # the fill of a class that the style sheet lacks
    return seen | {"lightness": int(re.search("[0-9]+", seen["background"])[0])}


def test_one_bit_on_a_dark_phone(tmp_path):
    seen = opened(judged(*one_zero_sign(), explain=True), tmp_path, 400, DARK)
    assert seen["headline"].startswith("DIFFERENT 1 element differs")
    assert (seen["cause"], seen["marked"], len(seen["fills"])) == ("signed-zero", 2, 2)
    assert seen["lightness"] < 40


def test_a_rope_fault_on_a_light_desktop(tmp_path):
    native, oracle, config = wrong_rope_base()
    seen = opened(judged(native, oracle, explain=True, config=config), tmp_path, 1200)
    assert (seen["cause"], len(seen["pictures"])) == ("rope-frequency", 5)
    assert len(seen["fills"]) > 8
    assert seen["lightness"] > 220


def test_the_browser_starts_for_a_user_who_gets_no_user_namespace(tmp_path):
    """A process in a user namespace without an id map is not root, and can make no further namespace."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "--user", "true"], capture_output=True).returncode:
        pytest.skip("needs `unshare --user`")
    test = f"{__file__}::{test_one_bit_on_a_dark_phone.__name__}"
    options = "-m", "browser", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'inner'}"
    command = ["unshare", "--user", sys.executable, "-m", "pytest", *options, test]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
