"""report.html in real headless Chromium, for real jobs and for recorded incidents."""

import json
import os
import sys
from dataclasses import replace

import pytest

from ddpwatch import page
from ddpwatch.model import GpuPoint, Throttle
from tests.support import incidents
from tests.support.browser import chromium, show, texts
from tests.support.jobs import ended, job

# Whatever can't be read: too faint for WCAG's level AA, outside its box, or off the page.
FLAWS = """
    const light = color => {
        const [r, g, b] = color.match(/[\\d.]+/g).map(v => ((v / 255 + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const behind = e => {
        const color = getComputedStyle(e).backgroundColor;
        return color == "rgba(0, 0, 0, 0)" ? behind(e.parentElement) : color;
    };
    const flaws = [], root = document.documentElement;
    for (const e of document.querySelectorAll("main :not(svg, svg *)")) {
        const ratio = light(getComputedStyle(e).color) / light(behind(e));
        if (Math.max(ratio, 1 / ratio) < 4.5) flaws.push("faint: " + e.outerHTML.slice(0, 99));
    }
    for (const e of document.querySelectorAll(".box text")) {
        const inner = e.getBBox(), outer = e.parentNode.querySelector("rect").getBBox();
        if (inner.x + inner.width > outer.width) flaws.push("outside: " + e.textContent);
    }
    if (root.scrollWidth > root.clientWidth) flaws.push("the page scrolls sideways");
    if (document.querySelector("script, img, iframe, [src], a")) flaws.push("a foreign element");
    return flaws.concat(performance.getEntriesByType("resource").map(entry => entry.name));
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


def opened(browser, path, *view):
    show(browser, path, *view)
    assert browser.execute_script(FLAWS) + browser.get_log("browser") == []
    return lambda selector: texts(browser, selector)


def rendered(folder, incident):
    (folder / "report.html").write_text(page.render(incident))
    return folder / "report.html"


@pytest.mark.page_process
def test_a_real_deadlock(launch, browser):
    body = """
        if RANK == 0:
            train(1)
        else:
            dist.barrier()
    """
    run = launch.torchrun(job(body))
    verdict = ended(run, 124)
    (launch.folder / "train.py").unlink()
    folder = run.incident_paths()[0].parent.rename(launch.folder / "moved")
    seen = opened(browser, folder / "report.html")
    assert seen("h1") == [verdict["summary"]]
    assert {verdict["advice"], verdict["divergence"]} <= set(seen("#verdict dd"))
    assert {"else:", "dist.barrier()"} <= set(seen(".source code"))
    assert sorted(seen(".box .who")) == ["rank 0", "rank 1"]
    assert [cell.split()[0] for cell in seen("td.mark")] == ["all_reduce", "barrier"]
    number, says = seen("th.mark")[0].split(": ")
    assert (f"collective {number}," in verdict["summary"], says) == (True, "diverges here")
    assert "stopped 2 ranks" in seen("#action")[0]
    assert "torch" in seen("#versions dt")

    assert all("train.py" in frame for frame in seen(".frame"))
    browser.find_element("css selector", ".library summary").click()
    assert any("torch/autograd/" in frame for frame in seen(".frame"))

    explained = launch.command(
        sys.executable, "-X", "importtime", "-m", "ddpwatch", "explain", folder, "--json"
    ).finish(0)
    assert json.loads(explained.stdout) == verdict
    imported = {line.split()[-1] for line in explained.stderr.splitlines()}
    assert ("msgspec" in imported, "torch" in imported) == (True, False)


def test_a_jobs_text_stays_text_and_its_secrets_stay_its_own(launch, browser):
    source = r"""
        import threading
        odd = "</title></pre><script>document.title=1</script>{{ 7*7 }}\x1b[2J\u202e\udcff"
        threading.current_thread().name = odd
        api_key = "hunter2"
        local = "".join(["swo", "rdfish"])
        raise ValueError(odd)  # <img src=x>
    """
    script = launch.script(source, os.fsdecode(b'<img src="x">\x1b[31m\xff.py'))
    words = ["--log-format=console", "run", "--", sys.executable, script, "--token", "hunter2"]
    run = launch.ddpwatch(*words, env={"NCCL_ODD": "<a href=x>", "PRIVATE": "hunter2"})
    ended(run, 1)
    folder = run.incident_paths()[0].parent
    seen = opened(browser, folder / "report.html")
    shown = r"</title></pre><script>document.title=1</script>{{ 7*7 }}\x1b[2J\u202e\udcff"
    assert seen(".exception") == [f"ValueError {shown}"]
    assert r'<img src="x">\x1b[31m\udcff.py:7' in seen(".place")[0]
    for path in folder.iterdir():
        assert not any(s in path.read_text() for s in ("hunter2", "swordfish", "\x1b")), path
    told = launch.ddpwatch("explain", folder, env={"PYTHONIOENCODING": "ascii"}).finish(0).stdout
    assert shown in told
    assert "\x1b" not in told + run.stderr[run.stderr.index("ddpwatch: crash") :]


def test_every_recorded_incident_can_be_read_in_light_and_dark(browser, tmp_path):
    cases = [incidents.recorded(path.stem) for path in sorted(incidents.RECORDED.iterdir())]
    cases += [incidents.ring(64), incidents.grid(64, 9), incidents.lost_node()]
    backgrounds = set()
    for incident in cases:
        path = rendered(tmp_path, incident)
        for view in (("light", 1100), ("dark", 400)):
            assert opened(browser, path, *view)("h1") == [incident.verdict.summary]
            body = browser.find_element("css selector", "body")
            backgrounds.add(body.value_of_css_property("background-color"))
    assert len(backgrounds) == 2


def test_a_blocked_loader_worker_is_in_view_and_idle_threads_are_not(browser, tmp_path):
    seen = opened(browser, rendered(tmp_path, incidents.recorded("gloo_loader")))
    assert any("os.read" in frame for frame in seen("#stacks .culprit .frame.own"))
    assert not any("QueueFeederThread" in title for title in seen("summary"))


def test_an_overheated_gpu(browser, tmp_path):
    incident = incidents.recorded("nccl_hook")
    history = tuple(GpuPoint(60 - n, 64 + n // 2, 1980 - n * 9, n > 44) for n in range(60))
    gpu = replace(incident.gpus[0], temperature_c=94, throttle=(Throttle.THERMAL,), history=history)
    seen = opened(browser, rendered(tmp_path, incidents.rediagnosed(incident, gpus=(gpu,))))
    assert "rose from 64 to 94 °C" in seen("#verdict")[0]
    assert seen(".gpu .badge") == ["hot: up to 94 °C", "throttled: thermal"]
    heat, limit, shaded, stall = (
        browser.find_element("css selector", f".gpu .{name}").rect
        for name in ("line", "limit", "throttled", "stall")
    )
    assert heat["y"] < limit["y"] < heat["y"] + heat["height"]
    assert shaded["x"] < stall["x"] < shaded["x"] + shaded["width"]


def test_16384_ranks_make_a_short_page(browser, tmp_path):
    path = rendered(tmp_path, incidents.enlarged("gloo_uneven_batches", 16384, 9001))
    seen = opened(browser, path)
    assert path.stat().st_size < 50_000
    assert seen("#verdict .culprit b")[0] == "rank 9001"
    assert "on node-1125" in seen("#verdict .site.culprit")[0]
    assert seen("th[scope=row]") == ["rank 9001", "16,383 ranks: 0-9000, 9002-16383"]
    assert browser.execute_script("return document.body.scrollHeight") < 3000
