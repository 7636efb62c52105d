"""The HTML page, in headless Chromium."""

import shutil

import pytest
from onnx_graph import Graph, small_cnn

from nnopt.reports.inspection import inspect
from nnopt.reports.profiling import profile

HOSTILE = [
    "</script><script>window.ran = 1</script>",
    "<img src=x onerror='window.ran = 1'>",
    "\"'><svg onload=window.ran=1>",
    "<!-- $data ${window.ran = 1} &amp; \u2028 名",
    "__proto__",
]


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="pip install playwright")
    if (chromium := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("install chromium")
    with api.sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        yield launched
        launched.close()


@pytest.fixture
def open_page(browser):
    """A page that raises an error, logs one or asks for any other file fails its test."""
    page, faults = browser.new_page(viewport={"width": 1400, "height": 820}), []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: faults.append(message.text))

    def load(path):
        page.on("request", lambda x: x.url == path.as_uri() or faults.append(x.url))
        page.goto(path.as_uri())
        return page

    yield load
    page.close()
    assert not faults


def test_a_click_leads_from_a_kernel_to_its_ir_and_sources_and_back(open_page, tmp_path):
    report = inspect(small_cnn("batch").model(), html=tmp_path / "page.html")
    page = open_page(tmp_path / "page.html")
    assert page.locator("#before .row").count() == len(small_cnn().nodes)
    assert page.locator("#after .row").count() == len(report["kernels"])
    last = report["kernels"][-1]
    page.locator("#after .row").last.click()
    assert page.locator("#ir").text_content().startswith(f"loop.kernel @{last['name']}(")
    assert page.locator("#before .related .aside").all_text_contents() == ["flat", "y"]
    page.locator("#details button", has_text="flat").click()
    assert page.locator("#details h3").text_content() == "flat"
    page.locator("#memory .mark").first.click()
    assert page.locator("#details h3").text_content().startswith("#0 ")
    working = [kernel for kernel in report["kernels"] if kernel["operations"]]
    assert page.locator("#roofline .mark").count() == len(working)


def test_hostile_names_are_text(open_page, tmp_path):
    g = Graph()
    x = g.input("<b>x</b>", g.normal(4, 4), ["<i>n</i>", 4])
    for name in HOSTILE:
        x = g.op("MatMul", x, g.constant(g.normal(4, 4), f"{name}.w"), name=name)
    g.output("\u202eturned", "Neg", x)
    inspect(g.save(tmp_path / "<u>m&.onnx"), opt_level=1, html=tmp_path / "page.html")
    page = open_page(tmp_path / "page.html")
    assert page.locator("#before .aside").all_text_contents() == [*HOSTILE, r"\u202eturned"]
    assert page.locator("#title").text_content() == "<u>m&.onnx"
    for number, name in enumerate(HOSTILE):
        page.locator("#after .row").nth(number).click()
        assert page.locator("#details button").first.text_content() == name
        assert f"{name}.w" in page.locator("#details").text_content()
    assert page.evaluate("window.ran") is None
    assert page.locator("img, u, [onload]").count() == 0
    assert page.locator("script").count() == 2


def test_a_thousand_nodes_stay_usable(open_page, tmp_path):
    g = Graph()
    x = g.input("x", g.normal(4, 8))
    while len(g.nodes) < 1000:
        hidden = g.op("Relu", g.op("MatMul", x, g.normal(8, 8)))
        x = g.op("Add", x, g.op("MatMul", hidden, g.normal(8, 8)))
    g.outputs.append(x)
    inspect(g.model(), opt_level=1, html=tmp_path / "page.html")
    page = open_page(tmp_path / "page.html")
    devtools = page.context.new_cdp_session(page)
    devtools.send("Performance.enable", {"timeDomain": "threadTicks"})
    assert page.locator("#before .row").count() == 1000
    page.fill("#search", "t997")
    assert page.locator("#details h3").text_content() == "t997"
    for panel, row in (("#before", ".chosen"), ("#after", ".related")):
        view, place = (page.locator(x).bounding_box() for x in (panel, f"{panel} {row}"))
        assert view["y"] <= place["y"] <= view["y"] + view["height"] - place["height"]
    # The renderer's own time, which other processes do not stretch.
    metrics = {x["name"]: x["value"] for x in devtools.send("Performance.getMetrics")["metrics"]}
    assert 0 < metrics["TaskDuration"] < 2


def test_a_profile_puts_its_kernels_under_measured_roofs(open_page, tmp_path):
    report = profile(small_cnn().model(), opt_level=1, threads=1, html=tmp_path / "page.html")
    page = open_page(tmp_path / "page.html")
    assert "measured roofs" in page.locator("#roofline-note").text_content()
    assert page.locator("#roofline .mark").count() == len(report["kernels"])
    assert "whole run" in page.locator("#totals").text_content()


def test_a_model_without_kernels_has_a_page(open_page, tmp_path):
    g = Graph()
    g.output("y", "Identity", g.input("x", g.normal(2)))
    inspect(g.model(), html=tmp_path / "page.html")
    assert "identity" in open_page(tmp_path / "page.html").locator("#details").text_content()


@pytest.fixture
def blocks(open_page, tmp_path):
    g = Graph()
    x = g.input("x", g.normal(1, 2, 3, 4, 5, 16))
    for block in range(4):
        for layer in range(6):
            x = g.op("MatMul", x, g.normal(16, 16), name=f"/block{block}/layer{layer}/MatMul")
            x = g.op("Softmax", x, name=f"/block{block}/layer{layer}/Softmax")
    g.outputs.append(x)
    inspect(g.model(), opt_level=1, html=tmp_path / "page.html")
    return open_page(tmp_path / "page.html")


def test_layers_fold_by_prefix_and_open_for_a_click_or_a_search(blocks):
    for panel in ("#before", "#after"):
        titles = blocks.locator(f"{panel} .group b").all_text_contents()
        assert titles == [f"/block{number}" for number in range(4)]
        assert blocks.locator(f"{panel} .row").count() == 12  # The chosen kernel's block is open.
    blocks.locator("#after .group").last.click()
    assert blocks.locator("#after .row").count() == 24
    blocks.fill("#search", "/block2/layer5/Soft")
    assert blocks.locator("#before .chosen .aside").text_content() == "/block2/layer5/Softmax"
    assert blocks.locator("#before .related").count() == 1


def test_the_page_sorts_and_totals_kernels_and_cuts_no_shape(blocks):
    blocks.set_viewport_size({"width": 950, "height": 700})
    blocks.select_option("#sort", "operations")
    blocks.fill("#top", "3")
    assert blocks.locator("#after .row b").all_text_contents() == ["matmul"] * 3
    is_whole = "cells => cells.map(x => x.scrollWidth <= x.clientWidth)"
    assert blocks.locator("#after .shape").evaluate_all(is_whole) == [True] * 3
    blocks.select_option("#sort", "op")
    assert blocks.locator("#after .group b").all_text_contents() == ["matmul", "softmax"]
    assert blocks.locator("#after .shape").all_text_contents() == ["24 kernels"] * 2
