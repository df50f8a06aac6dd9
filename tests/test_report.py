"""The report, used in a real browser."""

import itertools
import json
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlencode

import pytest
from browsing import CHROMIUM, chromium, visit
from generated import write_job
from playwright.sync_api import expect

import marey
from marey._analysis import palette

ROOT = Path(__file__).parents[1]
DATA = ROOT.parent / "shared/data"
NAME = '</script><img src=x onerror=alert(1)>$style"&amp;'
HOST = "<a href='x'>h</a>"
LONG_NAME = "void at::native::kernel<" + "c10::Half, " * 60 + "Last>()"
SLOW, LOADER, WORST_STEP, GUTTER_PX = 9, 14, 5, 168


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


@pytest.fixture(scope="module")
def opened(browser, folder):
    with visit(browser, folder / "report.html") as page:
        yield completed(page)


@pytest.fixture
def page(opened):
    return reset(opened)


@pytest.fixture(scope="module")
def large_job(tmp_path_factory):
    """More ranks than rows, two stragglers, Python before the model, and a very long first step."""
    folder = tmp_path_factory.mktemp("large") / "trace"
    write_job(folder, 18, 7, slow=SLOW, loader=LOADER, preparing_ns=4_000_000, name=LONG_NAME)
    marey.open(folder).report(folder / "report.html")
    return folder


@pytest.fixture(scope="module")
def opened_large(browser, large_job):
    with visit(browser, large_job / "report.html", permissions=["clipboard-read", "clipboard-write"]) as page:
        yield completed(page)


@pytest.fixture
def large(opened_large):
    return reset(opened_large)


def reset(page):
    """Starting plotly takes seconds, so tests share a page. All its state is in its address, or goes with the step."""
    page.evaluate("location.hash = 'step=-1'")
    expect(page.locator("#step-note")).to_contain_text("this is the nearest")
    page.evaluate("location.hash = ''")
    expect(page.locator("#step-note")).not_to_contain_text("this is the nearest")
    page.mouse.move(0, 0)
    page.evaluate("scrollTo(0, 0)")
    return page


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
    page.evaluate("scrollTo(0, 0)")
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
    page.get_by_role("button", name="Show it").first.click()
    expect(page.locator("#marey-canvas")).to_be_focused()
    expect(page.locator("#step")).to_have_value(str(WORST_STEP))
    page.click("#clear")
    with_ghost = picture(page)
    expect(page.locator("#legend")).to_contain_text("ghost: ")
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

    for _ in range(2):
        page.mouse.move(*point(page, 0.25))
        page.mouse.down()
        page.mouse.move(*point(page, 0.5), steps=3)
        page.mouse.up()
    page.click("#reset")
    expect(page.locator("#reset")).to_be_disabled()
    expect(page.locator("#reset")).to_be_focused()
    page.mouse.dblclick(*point(page, 0.3))
    assert shown_ms(page) == [start, end]


def test_hovering_tells_what_a_bar_is(page):
    page.mouse.move(*point(page, 0.015))
    lines = page.locator("#tooltip p").all_inner_texts()
    assert lines[:2] == ["aten::mm", f"rank 0 on {HOST}0: compute"]
    assert lines[-2:] == [f"module {NAME}.layers.0.attention", f"{NAME} gemm"]
    x, y = point(page, 0.8)
    page.mouse.move(x, y + 10)
    expect(page.locator("#tooltip")).to_contain_text(re.compile(rf"all_reduce.*transfer 600 us; rank {SLOW} came last"))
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
    expect(repeat).to_have_attribute("aria-expanded", "true")
    assert picture(page) == all_layers
    repeat.click()
    expect(node(page, "layers.2")).to_have_count(0)
    assert picture(page) == plain

    page.mouse.click(*point(page, 0.1))
    expect(page.locator("#selection")).to_contain_text(
        re.compile(r"forward . .*layers\.1 . mlp . aten::mm \(1 of 2\)$")
    )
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
    expect(page.locator("#selection-note")).to_have_text(f"10 bars in 10 rows in step {WORST_STEP + 1}")
    expect(page.locator("#selection")).to_contain_text("layers.0")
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
    expect(page.locator("#table tfoot")).to_have_text(re.compile(r"total\d+ ms$"))


def test_names_stay_text(page):
    expect(node(page, NAME)).to_have_count(1)
    expect(page.locator("#run-chart")).to_contain_text(f"{HOST}1 · rank {SLOW}")
    expect(page.locator("main img, main a, #tooltip img")).to_have_count(0)


def test_memory_and_flops_can_be_shown(page):
    height = page.locator("#marey-canvas").bounding_box()["height"]
    page.check("#show-resources")
    expect(page.locator("#growth-title")).to_have_text("Memory of rank 0 at the end of each step")
    assert page.locator("#marey-canvas").bounding_box()["height"] > height


def show_card(page, words):
    page.locator("#verdict article", has_text=words).get_by_role("button", name="Show it").click()


def test_the_cards_are_the_terminals_and_each_shows_its_evidence(large, large_job):
    printed = command("analyze", large_job, "--all").stdout
    headlines = [" ".join(card.split("\n  ")[0].split()) for card in printed.split("\n\n")]
    cards = [text.removesuffix("Show it") for text in large.locator("#verdict h2").all_inner_texts()]
    assert len(cards) >= 4
    assert cards == headlines[: len(cards)]

    whole = shown_ms(large)
    for words, selected, where in (
        (f"rank {LOADER} spends", "data loading", f"on rank {LOADER} "),
        (f"rank {SLOW} spends", "all the work", f"on rank {SLOW} "),
        ("outside the model", "the calls of normalize, resize", "in 2 rows"),
    ):
        show_card(large, words)
        expect(large.locator("#selection")).to_have_text(f"Selected: {selected}")
        expect(large.locator("#selection-note")).to_contain_text(where)
    start, end = shown_ms(large)
    assert end - start < whole[1] - whole[0]
    expect(large.locator("#stack")).not_to_have_value("none")


def test_figures_of_one_name_are_the_terminals(large, large_job):
    printed = command("analyze", large_job).stdout
    median, average = re.search(r"(?s)median step takes (\S+ ms).*?mean\s+is\s+(\S+\s+ms)", printed).groups()
    assert f"(median {median}, average {' '.join(average.split())})" in large.inner_text("#run-title")
    hovers = "id => document.getElementById(id).data.flatMap(trace => trace.hovertext ?? trace.text).flat().join('|')"
    in_terminal = dict(re.findall(r"^ +(\d+) +(\S+ [mu]s) ", command("stragglers", large_job).stdout, re.M))
    in_chart = dict(re.findall(r"rank (\d+), waiting: (\S+ [mu]s)", large.evaluate(hovers, "kind-chart")))
    in_both = in_terminal.keys() & in_chart.keys()
    assert len(in_both) > 5
    assert all(in_chart[rank] == in_terminal[rank] for rank in in_both)
    step, duration = large.input_value("#step"), re.search(r"takes (\S+ ms)", large.inner_text("#step-note"))[1]
    assert f"step {step}: {duration}" in large.evaluate(hovers, "run-chart")
    kinds = re.findall(r"^ +\S+ [mun]?s +\d+% +(.+)$", printed, re.M)
    assert kinds
    assert set(kinds) <= {kind.words for kind in palette.KINDS.values()}
    place = re.search(r"normalize \(images.py:9\), (\S+ ms)", printed)[1]
    expect(large.locator("#flame-graph").get_by_role("button", name=f"normalize {place}")).to_have_count(1)
    # The first step lies far above the scale.
    expect(large.locator("#run-chart .annotation-text")).to_have_text(re.compile(r"^4\d\d ms$"))


def test_a_gap_says_what_the_gpu_waits_for(large):
    show_card(large, "outside the model")
    large.select_option("#stack", str(SLOW))
    for _ in range(40):
        large.locator("#marey-canvas").press("ArrowDown")
        if f"rank {SLOW} " in large.inner_text("#tooltip") and "The GPU is" in large.inner_text("#tooltip"):
            break
    expect(large.locator("#tooltip")).to_contain_text(re.compile(r"waits for the host.*in normalize \(images.py:9\)"))


def test_a_reload_and_back_restore_the_view(large):
    def view():
        values = [large.input_value(control) for control in ("#step", "#search", "#stack")]
        return values, [large.inner_text(part) for part in ("#range", "#selection-bar", "#table")], picture(large)

    large.select_option("#step", "2")
    large.fill("#search", "IMAGES norm*ize|x -resize")
    expect(large.locator("#table-tabs [aria-pressed=true]")).to_have_text("functions (1)")
    large.locator("#table").get_by_role("button", name="normalize").click()
    expect(large.locator("#flame-graph [aria-current=true]")).to_contain_text("normalize")
    large.click("#zoom-to")
    before = view()
    large.click("#next")
    expect(large.locator("#selection-note")).to_contain_text("in step 3")
    large.go_back()
    expect(large.locator("#selection-note")).to_contain_text("in step 2")
    assert view() == before
    large.reload()
    completed(large)
    assert view() == before


def test_any_address_stays_text(page):
    keys = ["step", "zoom", "search", "tab", "sort", "stack", "ghost", "heat", "by", "flame", "root", "colour"]
    for selected in NAME, "card-length", "node-constructor_x", "host-__proto__", "kernel-", "op-1":
        address = urlencode(dict.fromkeys(keys, NAME) | {"select": selected})
        page.evaluate("address => { location.hash = address; }", address)
        expect(page.locator("#search")).to_have_value(NAME)
        expect(page.locator("#selection-note")).to_contain_text("shows none of it")
        expect(page.locator("body img:not(svg *), body a")).to_have_count(0)
        reset(page)


def test_a_long_name_is_shortened_and_can_be_copied_whole(large):
    name = large.locator("#table tbody button").filter(has_text="kernel<")
    assert len(name.inner_text()) < 40
    name.click()
    expect(name).to_be_focused()
    large.click("#copy-name")
    expect(large.locator("#copy-name")).to_have_text("Copied")
    assert large.evaluate("navigator.clipboard.readText()") == f"{LONG_NAME} gemm"
    large.get_by_role("button", name="operators", exact=True).click()
    expect(large.locator("#table tr.marked td:first-child")).to_have_text(["aten::mm"])

    alike = [LONG_NAME, LONG_NAME.replace("Last", "Other"), LONG_NAME.replace("Last", "c10::Half, Last")]
    shorten = "async names => [...(await import('marey/names.js')).shortNames(names).values()]"
    assert large.evaluate(shorten, alike) == ["kernel<Last, …>", "kernel<Other, …>", "kernel<Last, …> #2"]


def test_nothing_overlaps_or_overflows_in_a_narrow_window(large):
    large.set_viewport_size({"width": 900, "height": 900})
    large.wait_for_function("() => document.querySelector('#kind-chart svg').clientWidth > 800")
    boxes = "all => all.map(it => it.getBoundingClientRect().toJSON()).filter(box => box.width > 0)"
    texts = large.locator("figure :is(text, figcaption, .legend > span, .barlayer)").evaluate_all(boxes)
    for a, b in itertools.combinations(texts, 2):
        across, down = (min(a[to], b[to]) - max(a[at], b[at]) for at, to in [("left", "right"), ("top", "bottom")])
        assert min(across, down) < 2, (a, b)
    assert large.evaluate("document.documentElement.scrollWidth") <= 900
    large.set_viewport_size({"width": 1440, "height": 1400})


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
        frame = completed(page.frame_locator("iframe"))
        expect(frame.locator("#verdict")).to_contain_text(f"rank {SLOW}")
        frame.get_by_role("button", name="Show it").first.click()
        expect(frame.locator("#selection-note")).to_contain_text(f"on rank {SLOW}")
        assert "#" not in page.url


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
        (DATA / "kineto/single/h100-timesformer.json.gz", r"(?s)Flame graph.*normalize 106 ms.*Memory of.*Roofline"),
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
