"""The rich displays in a real browser."""

import shutil

import pytest
from workbench_models import HOSTILE, network, reports

import mnnjax
from mnnjax import GraphBuilder

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not shutil.which("chromium"):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser):
    """Fails on any script error, and on any request for something other than the page itself."""
    problems = []
    with browser.new_context(offline=True) as context:
        context.set_default_timeout(120_000)  # for a busy machine
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("request", lambda request: request.is_navigation_request() or problems.append(request.url))
        yield page
    assert not problems


@pytest.fixture
def show(page, tmp_path):
    def show(report, suffix=".html"):
        report.save(path := tmp_path / f"report{suffix}")
        page.goto(path.as_uri())

    return show


@pytest.fixture(scope="module")
def large():
    """1,600 ops, as 800 residual steps."""
    b = GraphBuilder()
    x = b.input("x", (1, 4))
    for step in range(800):
        x = b.binary("ADD", x, b.op("TanH", x, name=f"tanh{step}"), name=f"add{step}")
    return mnnjax.load(b.build(x))


def brightness(page, selector, style):
    """From 0 to 255, as the browser paints it."""
    script = """(element, style) => {
        const canvas = new OffscreenCanvas(1, 1).getContext("2d");
        canvas.fillStyle = getComputedStyle(element)[style];
        canvas.fillRect(0, 0, 1, 1);
        return canvas.getImageData(0, 0, 1, 1).data[1];
    }"""
    return page.locator(selector).first.evaluate(script, style)


def test_every_display_shows_names_as_text_in_both_themes(page, show):
    for kind, report in reports(network(HOSTILE)).items():
        show(report)
        shown = page.locator("svg" if kind == "drawing" else ".tables").text_content()
        assert all(name in shown for name in HOSTILE[:2]), kind
        assert page.evaluate("window.hacked") is None and not page.locator("img").count()
        for scheme, sign in (("light", 1), ("dark", -1)):
            page.emulate_media(color_scheme=scheme)
            text = (".kind", "fill") if kind == "drawing" else ("th", "color")
            assert sign * (brightness(page, "div.mnnjax", "backgroundColor") - brightness(page, *text)) > 200


def test_displays_follow_a_notebooks_theme_and_work_side_by_side(page):
    model = network()
    theme = "--jp-layout-color0: #111; --jp-content-font-color1: #fff"
    page.set_content(f'<body style="{theme}">{model._repr_html_()}{model.draw()._repr_html_() * 2}')
    assert brightness(page, "th", "color") == brightness(page, ".kind", "fill") == 255
    page.locator(".viewer input").last.fill("scale")
    assert [panel.is_visible() for panel in page.locator("aside").all()] == [False, True]


def test_a_saved_svg_stands_alone(page, show):
    page.emulate_media(color_scheme="dark")
    show(network(HOSTILE).draw(), ".svg")
    assert page.locator(".node").count() == 10 and page.evaluate("window.hacked") is None
    assert brightness(page, ".kind", "fill") - brightness(page, ".node rect", "fill") > 150


def test_tables_filter_and_sort(page, show, large):
    show(large.summary())
    ops = page.locator("[data-key=ops]")
    names = ops.locator("tbody tr:not([hidden]) td:first-child")
    ops.locator("input").fill("tanh79")
    assert names.all_inner_texts() == ["tanh79", *(f"tanh79{digit}" for digit in range(10))]
    ops.locator("th").first.dblclick()
    assert names.first.inner_text() == "tanh799"


def test_a_large_drawing_can_be_searched_and_zoomed(page, show, large):
    show(large.draw())
    canvas = page.locator(".canvas").bounding_box()
    page.locator("input").fill("tanh700")
    found = page.locator(".node.chosen").bounding_box()
    assert canvas["y"] < found["y"] < canvas["y"] + canvas["height"]
    assert "input: add699" in page.locator("aside").inner_text()
    page.locator('.node[data-index="1402"]').click()
    assert page.locator("aside").inner_text().startswith("add700")
    page.locator("[data-zoom=fit]").click()
    assert page.locator("svg").bounding_box()["height"] <= canvas["height"]
