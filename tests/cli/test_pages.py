"""`offplan sweep`, `offplan report` and the two `trace` commands."""

import json
import shlex
import shutil
import subprocess
from collections import defaultdict
from xml.etree import ElementTree

import pytest
from browser import open_browser

MIB = 1 << 20
PLAIN, PREDICTED = "plain step (simulated)", "predicted step (simulated)"
RECOMPUTING = ("--policy", "recompute", "--set", "grain=all", "--limit", "min")


@pytest.fixture(scope="module")
def hostile(build, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hostile")
    subprocess.run([build / "tests/report/write_hostile"], cwd=folder, check=True)
    return folder / "hostile.db"


@pytest.fixture
def run(shell, samples):
    """Makes a.db and a.plan, and gives the statistics of an invented run, which it also writes to s.json."""
    shutil.copy(samples / "recipes.db", shell.folder / "a.db")
    figures = shell.json("offplan", "generate", "a.db", *RECOMPUTING, "--json")
    ms = 10**6
    stats = {key: figures[key] for key in ("limit_bytes", "predicted_peak_bytes", "predicted_step_s")}
    stats |= {"measured_peak_bytes": 123 * MIB, "measured_step_s": 2.5, "steps": 9, "steps_off_plan": 2}
    spans = [["store", 2, 0, 600 * ms, "disk"], ["store", -1, 500 * ms, 1000 * ms, "disk"]]
    spans += [["wait", 2, 100 * ms, 400 * ms, "disk"], ["recompute", 6, 1000 * ms, 1070 * ms]]
    ticks = [[t, 30 * ms * t, 120 * MIB][: 3 if t % 2 else 2] for t in range(62)]
    stats["timeline"] = {"step": 4, "clock": "host", "step_ns": 2000 * ms, "ticks": ticks, "spans": spans}
    shell.write("s.json", json.dumps(stats))
    return stats


def report(shell, *words):
    """Pages are well-formed XML too, which is a stricter test than a browser's."""
    shell.run("offplan", "report", *words, "-o", "page.html")
    return ElementTree.parse(shell.folder / "page.html").getroot()


def text_of(element):
    return " ".join(" ".join(element.itertext()).split())


def read_trace(path):
    """Gives the events by process and track, having checked that the slices of each nest."""
    events = json.loads(path.read_bytes())["traceEvents"]
    names = {(event["pid"], event.get("tid")): event["args"]["name"] for event in events if event["ph"] == "M"}
    tracks, ends, depths = defaultdict(list), defaultdict(int), defaultdict(int)
    for event in (event for event in events if event["ph"] != "M"):
        thread = event["pid"], event.get("tid")
        tracks[names[event["pid"], None], event["name"] if event["ph"] == "C" else names[thread]].append(event)
        depths[thread] += {"B": 1, "E": -1}.get(event["ph"], 0)
        if event["ph"] == "X":
            assert round(1000 * event["ts"]) >= ends[thread]
            ends[thread] = round(1000 * (event["ts"] + event["dur"]))
    assert not any(depths.values())
    return dict(tracks)


def seconds(events):
    return sum(event["dur"] for event in events) / 1e6


def test_sweep_has_the_plans_that_generate_makes(shell, hostile):
    sweep = shell.json("offplan", "sweep", hostile, "--points", "2", "--host-limit", "1G", "--json")
    points = sweep["points"]
    assert points[0]["limit_bytes"] == sweep["smallest_limit_bytes"]
    assert points[-1]["limit_bytes"] == sweep["plain_peak_bytes"]
    assert sweep["host_limit_bytes"] == 1 << 30
    words = ["--limit", str(sweep["costless_limit_bytes"]), "--host-limit", "1G", "--json", "-o", "a.plan"]
    figures = shell.json("offplan", "generate", hostile, *words)
    (costless,) = (point for point in points if point["limit_bytes"] == figures["limit_bytes"])
    assert costless == pytest.approx({key: figures[key] for key in costless}, rel=1e-5)
    assert costless["predicted_step_s"] <= 1.01 * sweep["plain_step_s"]


def test_sweep_supposes_other_links(shell, hostile):
    words = ["offplan", "sweep", hostile, "--points", "1", "--policy", "optimizer"]
    slow, fast = (shell.json(*words, "--host-link", link, "--json") for link in ("100MB/s", "pcie5"))
    assert slow["points"][0]["predicted_step_s"] > 1.2 * fast["points"][0]["predicted_step_s"]
    assert slow["costless_limit_bytes"] is None
    result = shell.run(*words, "--host-link", "100MB/s", "-o", "chart.svg")
    for part in ("host 0.1 GB/s out and 0.1 in", "<- smallest", "Step by limit", "No limit costs nothing"):
        assert part in result.stdout
    assert "plan 1 of about" in result.stderr
    chart = ElementTree.parse(shell.folder / "chart.svg").getroot()
    assert "<evil a='\"'>&amp;" in text_of(chart)
    assert "smallest: " in text_of(chart)


def test_page_shows_plan_profile_and_run(shell, run):
    page = report(shell, "a.db", "a.plan", "--stats", "s.json", "--points", "1", "--policy", "layers")
    for part in (
        "measured 123 MiB",
        "2 of the run's 9 steps left the plan",
        "Measured, in step 4 2.00 s, with 300 ms of stalls and 70.0 ms of recomputation",
        "to disk 50% busy",
        "300 ms at 100 ms, for activation blocks.0#0 (16.0 MiB)",
        "Step time against limit",
        "recomputed 160 MiB of activations 10 tensors, where * is 1\N{EN DASH}10",
        "A recipe takes 4.00 ms",
    ):
        assert part in text_of(page)
    assert len(page.findall(".//circle[@class='measured']")) == 31 + 1  # The samples of memory, and the sweep's point.


def test_page_from_one_file(shell, run):
    assert "give the profile too" in shell.run("offplan", "report", "a.plan").stderr
    alone = text_of(ElementTree.parse(shell.folder / "a.html").getroot())
    assert "Memory over the step, by tick" in alone
    assert "blocks.*" in alone
    assert "Compute and transfers" not in alone
    planned_again = report(shell, "a.db", *RECOMPUTING[:4], "--stats", "s.json", "--points", "0")
    assert "Measured, in step 4" in text_of(planned_again)
    assert "Step time against limit" not in text_of(planned_again)


def test_page_shows_updates_on_the_host(shell, hostile):
    page = text_of(report(shell, hostile, "--limit", "min", "--host-update", "--host-link", "100MB/s", "--points", "0"))
    for part in ("What if the host link carried 0.1 GB/s?", "updated on the host", "takes the host"):
        assert part in page
    assert "keeps 32.0 MiB of optimizer state and master weights, which would take 671 ms" in page


def test_hostile_text_stays_text(shell, hostile):
    shell.run("offplan", "generate", hostile, "--limit", "min", "-o", "<evil>.plan")
    for files in (["<evil>.plan"], ["<evil>.plan", hostile]):
        page = report(shell, *files, "--points", "0")
        assert "</title></style><evil a='\"'>&amp;]]>\\ [2J%n" in text_of(page)
        assert not {"evil", "script", "link", "img"} & {element.tag for element in page.iter()}
    shell.run("offplan", "trace", hostile, "<evil>.plan", "-o", "t.json")
    assert "<evil a='\"'>&amp;]]>\\" in read_trace(shell.folder / "t.json")[PREDICTED, "to host"][0]["name"]
    assert "\x1b" not in shell.run("offprof", "report", hostile).stdout


RENDERED = """({
  title: document.title,
  text: document.body.innerText,
  tags: [...new Set([...document.querySelectorAll("*")].map(element => element.localName))],
  overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
  charts: [...document.querySelectorAll(".plot:not(.ruler) > svg")].map(chart => ({
    kind: chart.parentElement.classList[1],
    box: chart.getBoundingClientRect().toJSON(),
    marks: [...chart.querySelectorAll("path, circle")].map(
      mark => ({...mark.getBoundingClientRect().toJSON(), fill: getComputedStyle(mark).fill})),
  })),
})"""


def test_page_renders_in_a_browser(shell, hostile):
    name = "<img src=x onerror=alert(1)>"
    shell.run("offplan", "generate", hostile, "--limit", "min", "-o", f"{name}.plan")
    shell.run("offplan", "report", f"{name}.plan", hostile, "--points", "2", "-o", "page.html")
    path = shell.folder / "page.html"
    with open_browser(shell.folder) as browser:
        browser.load(path)
        pages = {width: browser.evaluate(RENDERED, width) for width in (1280, 400)}
    assert browser.complaints == []
    assert browser.requests == [path.as_uri()]
    for width, page in pages.items():
        assert name in page["title"]
        assert name in page["text"]
        assert "</title></style><evil a='\"'>&amp;]]>" in page["text"]
        assert not {"evil", "img", "script"} & set(page["tags"])
        assert page["overflow"] == 0
        assert {chart["kind"] for chart in page["charts"]} == {"memory", "lane", "sweep"}
        for chart in page["charts"]:
            box, marks = chart["box"], chart["marks"]
            assert box["width"] > width / 2
            assert box["height"] == {"memory": 160, "lane": 28, "sweep": 220}[chart["kind"]]
            assert all(box["left"] - 10 <= mark["left"] <= mark["right"] <= box["right"] + 10 for mark in marks)
            assert all(mark["fill"] != "rgb(0, 0, 0)" for mark in marks)  # What a colour that is missing gives.
            if chart["kind"] == "memory":
                assert any(mark["width"] > box["width"] / 2 and mark["height"] > 20 for mark in marks)
                assert len({mark["fill"] for mark in marks}) >= 4


def test_traces(shell, run):
    shell.run("offprof", "trace", "a.db")
    tracks = read_trace(shell.folder / "a.trace.json")
    assert [event["name"] for event in tracks[PLAIN, "phase"]] == ["forward", "backward", "update", "other"]
    assert seconds(tracks[PLAIN, "ticks"]) == pytest.approx(0.99)
    assert max(event["args"]["bytes"] for event in tracks[PLAIN, "memory"]) == 447 * MIB

    shell.run("offplan", "trace", "a.plan", "a.db", "--stats", "s.json")
    tracks = read_trace(shell.folder / "a.trace.json")
    assert seconds(tracks[PREDICTED, "ticks"]) == pytest.approx(run["predicted_step_s"], rel=0.01)
    assert len({event["name"] for event in tracks[PREDICTED, "recomputation"]}) == 10
    assert seconds(tracks["measured step 4 (the host's clock)", "to disk"]) == pytest.approx(1.1)

    assert "holds no times" in shell.run("offplan", "trace", "a.plan").stderr
    assert ("predicted step (no times: 1 ms stands for a tick)", "ticks") in read_trace(shell.folder / "a.trace.json")


def test_statistics_without_a_timeline_give_their_totals(shell, run):
    (shell.folder / "s.json").write_text(json.dumps({**run, "timeline": None}), encoding="utf-8-sig")
    page = text_of(report(shell, "a.plan", "--stats", "s.json"))
    assert "measured 2.50 s" in page
    assert "The statistics have no timeline" in page


def test_bad_statistics_are_refused(shell, run):
    def edited(**changes):
        return {**run, "timeline": {**run["timeline"], **changes}}

    for stats, message in [
        ({**run, "limit_bytes": 1}, "the run followed another plan"),
        ([], "is not a JSON object"),
        ({}, "'measured_peak_bytes' is missing or wrong"),
        (edited(ticks=[[0, 5], [1, 4]]), "'timeline.ticks'"),
        (edited(ticks=[[62, 0]]), "ticks or buffers that this plan lacks"),
        (edited(spans=[["wait", 48, 0, 1, "disk"]]), "ticks or buffers that this plan lacks"),
        (edited(spans=[["store", 0, 0, 1e300, "disk"]]), "'timeline.spans'"),
    ]:
        shell.write("s.json", json.dumps(stats))
        assert message in shell.run("offplan", "report", "a.plan", "--stats", "s.json", status=1).stderr


def test_wrong_files_and_options_are_explained(shell, run, hostile):
    before = shell.files()
    for call, status, message in [
        ("report s.json", 2, "and then --stats s.json"),
        ("report a.plan s.json", 2, "statistics after --stats"),
        ("report a.db a.db", 2, "are both profiles"),
        (f"report a.plan {shlex.quote(str(hostile))}", 1, "does not fit"),
        ("report a.plan a.db --limit 50%", 2, "--limit calls for a new plan"),
        ("report a.plan --policy layers", 2, "--policy needs the profile"),
        ("report a.plan --stats s.json -o s.json", 2, "would destroy"),
        ("trace a.db --stats s.json", 2, "needs the plan"),
        ("trace a.plan --stats a.db", 1, "a.db is not a JSON object"),
        ("sweep a.db --points 0", 2, "from 1 to 100"),
        ("sweep a.db --disk-link 3", 2, "such as 3.5GB/s"),
        ("sweep a.db --host-link pcie5", 2, "recorded on the CPU"),
    ]:
        assert message in shell.run("offplan", *shlex.split(call), status=status).stderr
    assert shell.files() == before
