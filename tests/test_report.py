"""The report, used in a real browser."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from browsing import CHROMIUM, chromium, visit
from generated import write_job
from playwright.sync_api import expect

import marey

ROOT = Path(__file__).parents[1]
DATA = ROOT.parent / "shared/data"
NAME = '</script><img src=x onerror=alert(1)>$style"&amp;'
HOST = "<a href='x'>h</a>"
SLOW, WORST_STEP, GUTTER_PX = 9, 5, 168


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        pytest.skip("chromium is not installed")
    expect.set_options(timeout=30_000)
    with chromium() as opened:
        yield opened


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report") / "trace"
    write_job(folder, 10, 9, slow=SLOW, worst_step=WORST_STEP, name=NAME, host=HOST)
    marey.open(folder).report(folder / "report.html")
    return folder


@pytest.fixture
def page(browser, folder):
    with visit(browser, folder / "report.html") as page:
        yield completed(page)


def completed(page):
    expect(page.locator("body")).to_have_attribute("data-state", "complete")
    return page


def command(*words):
    return subprocess.run([sys.executable, "-m", "marey", *map(str, words)], capture_output=True, text=True)


def picture(page, canvas="marey-canvas"):
    return page.evaluate("id => document.getElementById(id).toDataURL()", canvas)


def shown_ms(page):
    return [float(number) for number in re.findall(r"-?[\d.]+", page.inner_text("#range"))]


def point(page, across):
    """On the first rank's GPU, at this share of the graph's width."""
    box = page.locator("#marey-canvas").bounding_box()
    return box["x"] + GUTTER_PX + across * (box["width"] - GUTTER_PX - 12), box["y"] + 55


def node(page, name):
    return page.locator("#flow-nodes").get_by_role("button", name=name, exact=True)


def test_it_opens_on_the_verdict_and_the_worst_step(page):
    expect(page.locator("#verdict h2").first).to_contain_text(f"Straggler: rank {SLOW} spends")
    expect(page.locator("#step")).to_have_value(str(WORST_STEP))
    expect(page.locator("#step-note")).to_contain_text(f"100% on rank {SLOW}")
    expect(page.locator("#strategies")).to_contain_text("Data parallel: ranks 0-9")
    expect(page.locator("#left-out")).to_be_hidden()


def test_a_click_on_the_heat_map_picks_a_step_and_one_on_a_finding_goes_back(page):
    before, box = picture(page), page.locator("#run-chart .hm image").bounding_box()
    note = page.inner_text("#step-note")
    page.mouse.click(box["x"] + box["width"] * 2.5 / 9, box["y"] + box["height"] / 2, delay=50)
    expect(page.locator("#step")).to_have_value("2")
    expect(page.locator("#step-note")).not_to_have_text(note)
    assert picture(page) != before
    page.get_by_role("button", name="Show it").click()
    expect(page.locator("#marey-canvas")).to_be_focused()
    expect(page.locator("#step")).to_have_value(str(WORST_STEP))
    with_ghost = picture(page)
    page.select_option("#ghost", "none")
    assert with_ghost != before == picture(page)
    page.uncheck("#show-path")
    assert picture(page) != before


def test_a_drag_zooms_and_a_double_click_goes_back(page):
    (start, end), whole = shown_ms(page), picture(page)
    page.mouse.move(*point(page, 0.25))
    page.mouse.down()
    page.mouse.move(*point(page, 0.5), steps=3)
    page.mouse.up()
    assert shown_ms(page) == pytest.approx([start + (end - start) * share for share in (0.25, 0.5)], abs=0.1)
    assert picture(page) != whole
    page.mouse.dblclick(*point(page, 0.3))
    assert (shown_ms(page), picture(page)) == ([start, end], whole)


def test_hovering_tells_what_a_bar_is(page):
    page.mouse.move(*point(page, 0.015))
    lines = page.locator("#tooltip p").all_inner_texts()
    assert lines[:2] == ["aten::mm", f"rank 0 on {HOST}0: compute"]
    assert lines[-2:] == [f"module {NAME}.layers.0.attention", f"{NAME} gemm"]
    x, y = point(page, 0.8)
    page.mouse.move(x, y + 10)
    expect(page.locator("#tooltip")).to_contain_text(re.compile(rf"all_reduce.*transfer 600 µs; rank {SLOW} came last"))
    page.mouse.move(0, 0)
    expect(page.locator("#tooltip")).to_be_hidden()


def test_repeated_blocks_unfold_and_selection_is_linked_both_ways(page):
    plain, repeat = picture(page), node(page, "\N{MULTIPLICATION SIGN}4 layers")
    expect(node(page, "layers.2")).to_have_count(0)
    repeat.click()
    all_layers = picture(page)
    node(page, "layers.2").click()
    expect(page.locator("#selection")).to_have_text("Selected: layers.2")
    assert len({plain, all_layers, picture(page)}) == 3
    repeat.click()
    expect(node(page, "layers.2")).to_have_count(0)
    assert picture(page) == plain

    page.mouse.click(*point(page, 0.1))
    expect(page.locator("#selection")).to_contain_text(re.compile(r"forward . .*layers\.1 . mlp . aten::mm$"))
    expect(node(page, "layers.1")).to_have_attribute("aria-expanded", "true")
    expect(node(page, "aten::mm")).to_have_attribute("aria-current", "true")


def test_the_keyboard_does_what_the_pointer_does(page):
    start, end = shown_ms(page)
    page.focus("#marey-canvas")
    page.keyboard.press("+")
    zoomed = shown_ms(page)
    assert zoomed[1] - zoomed[0] == pytest.approx((end - start) / 2, abs=0.1)
    page.keyboard.press("Shift+ArrowRight")
    assert shown_ms(page)[0] > zoomed[0]
    for key in "0", "ArrowDown", "ArrowDown", "ArrowRight", "Enter":
        page.keyboard.press(key)
    expect(page.locator("#tooltip")).to_contain_text("layers.0.mlp")
    expect(page.locator("#selection")).to_contain_text("layers.0")
    page.keyboard.press("]")
    expect(page.locator("#selection")).to_be_empty()
    expect(page.locator("#step")).to_have_value(str(WORST_STEP + 1))
    node(page, "backward").press("Enter")
    expect(node(page, "backward")).to_have_attribute("aria-expanded", "true")
    expect(node(page, "backward")).to_be_focused()


def test_tables_sort_and_search(page):
    names = page.locator("#table tbody td:first-child")
    expect(names).to_have_text([f"{NAME} gemm", "ncclDevKernel_AllReduce", "update"])
    page.locator("#table").get_by_role("button", name="mean").click()
    expect(names.first).to_have_text("ncclDevKernel_AllReduce")
    page.fill("#search", "</SCRIPT>")
    expect(names).to_have_text([f"{NAME} gemm"])
    page.fill("#search", "")
    page.get_by_role("button", name="collectives").click()
    expect(page.locator("#table tbody")).to_contain_text("67 MB")


def test_names_stay_text(page):
    expect(node(page, NAME)).to_have_count(1)
    expect(page.locator("#run-chart")).to_contain_text(f"{HOST}1 · rank {SLOW}")
    expect(page.locator("main img, main a, #tooltip img")).to_have_count(0)


def test_memory_and_flops_can_be_shown(page):
    height = page.locator("#marey-canvas").bounding_box()["height"]
    page.check("#show-resources")
    expect(page.locator("#legend")).to_contain_text("memory in useFLOP/s")
    assert page.locator("#marey-canvas").bounding_box()["height"] > height


def test_it_follows_the_systems_theme_until_told_otherwise(browser, folder):
    with visit(browser, folder / "report.html", color_scheme="dark") as page:
        expect(completed(page).locator("html")).to_have_attribute("data-theme", "dark")
        dark = picture(page, "flow-canvas")
        page.click("#theme")
        expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
        assert picture(page, "flow-canvas") != dark


def test_it_works_in_a_notebooks_frame(browser, folder, tmp_path):
    (tmp_path / "notebook.html").write_text(marey.open(folder).report()._repr_html_(), encoding="utf-8")
    with visit(browser, tmp_path / "notebook.html") as page:
        expect(completed(page.frame_locator("iframe")).locator("#verdict")).to_contain_text(f"rank {SLOW}")


def test_a_long_run_says_what_it_left_out_and_warnings_are_shown(browser, tmp_path):
    write_job(tmp_path / "trace", 3, 900, layers=2)
    (tmp_path / "trace/processes/rank2.json").unlink()
    done = command("report", tmp_path / "trace", "-o", tmp_path / "new/report.html", "--json")
    said = json.loads(done.stdout)
    assert said["left_out"][0].startswith("400 of 900 steps")
    with visit(browser, tmp_path / "new/report.html") as page:
        expect(completed(page).locator("#left-out li")).to_have_text(said["left_out"])
        expect(page.locator("#verdict")).to_contain_text("Inconclusive: only 2 of 3 ranks")
        expect(page.locator(".warnings li")).to_have_text([f"Warning: {line}" for line in said["warnings"]])


@pytest.mark.parametrize(
    ("trace", "words"),
    [
        (ROOT / "trace-format/tests/fixtures/version-1-gpu", "critical path"),
        (DATA / "kineto/jobs/megatron-tp8-a100", r"(?s)begins with rank 0.*Tensor parallel: ranks 0-7"),
        (DATA / "kineto/jobs/ddp-resnet-4rank-rocm", r"(?s)begins with rank 3.*Data parallel: ranks 0-3"),
        (DATA / "pipeline-jobs/trace-ST.parquet", r"(?s)stage 3 \(ranks 6 and 7\).*Pipeline parallel.*Sharded"),
        (DATA / "kineto/single/mi210-gpu-only.json.gz", "critical path"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_real_traces_are_shown(browser, tmp_path, trace, words):
    if not trace.exists():
        pytest.skip("the shared traces are not beside this checkout")
    marey.open(trace).report(tmp_path / "report.html")
    with visit(browser, tmp_path / "report.html") as page:
        assert re.search(words, completed(page).inner_text("main"))


def test_a_file_that_cannot_be_the_report_is_refused_and_left_alone(folder, tmp_path):
    process = folder / "processes/rank0.json"
    (tmp_path / "folder.html").mkdir()
    for file, reason in (process, "ends in .html"), (tmp_path / "folder.html", "cannot be written"):
        refusal = command("report", folder, "-o", file)
        assert (refusal.returncode, reason in refusal.stderr) == (2, True), refusal.stderr
    assert json.loads(process.read_text())["rank"] == 0
    assert [file.name for file in tmp_path.iterdir()] == ["folder.html"]
