"""Opens the page of `gradnorm report` in Chromium, without a network: `make test-page`."""

import math
import re
import shutil

import pytest
from histories import history_of, layer, names_of, sound_norms
from programs import run
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

from gradnorm.cli import report
from gradnorm.diagnose import files


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in "headless no-sandbox disable-background-networking window-size=1280,1400".split():
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as opened:
        yield opened


def select(browser, selector):
    return browser.find_elements("css selector", selector)


def texts(browser, selector):
    return [element.get_attribute("textContent") for element in select(browser, selector)]


def show(browser, history, folder):
    files.save(history, folder / "history.pt")
    assert report.run(folder / "history.pt", None) == 0
    visit(browser, folder / "history.html")


def visit(browser, page):
    browser.get(page.as_uri())
    WebDriverWait(browser, 60).until(lambda _: select(browser, ".hm image"))
    browser.save_screenshot(page.with_suffix(".png"))
    assert [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"] == []
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []


def hover(browser):
    heat = select(browser, ".draglayer .x2y2 .nsewdrag")[0]
    webdriver.ActionChains(browser).move_to_element(heat).move_by_offset(1, 1).perform()
    return WebDriverWait(browser, 20).until(lambda _: texts(browser, ".hovertext"))[0]


def test_a_broken_run(browser, tmp_path):
    norms = sound_norms()
    norms[100, layer(3)] *= 100
    norms[101:104, :9] = math.nan
    show(browser, history_of(norms), tmp_path)
    assert texts(browser, "h1") == ["Trouble began at step 100"]
    assert texts(browser, "#suspects code")[0].startswith("blocks.3.")
    assert {"norm", "threshold", "skipped, NaN or inf"} <= set(texts(browser, ".legendtext"))
    assert len(select(browser, ".xy .point")) == 3
    assert {*texts(browser, ".y2tick")} == {"embedding", *(f"blocks.{i}" for i in range(6)), "head"}
    assert "its usual norm" in hover(browser)


def test_the_example_goes_from_the_error_to_the_page(browser, tmp_path):
    output = run("examples/broken_run.py", f"--out={tmp_path}")
    step, layer = re.search(r"gave up:\nFrom step (\d+) .*?'(.*?)'", output).groups()
    assert 40 <= int(step) <= 45 and layer == "model.layers.2"
    assert "In forward, 'model.layers.2" in output
    visit(browser, next(tmp_path.glob("*.html")))
    titles = " ".join(texts(browser, ".annotation-text"))
    assert "update over the weights" in titles and "Norm of the weights" in titles
    assert texts(browser, "#suspects code")[0].startswith("model.layers.2.")


def test_the_first_fact_leads(browser, tmp_path):
    norms = sound_norms()
    norms[40, layer(3)] *= 100
    norms[[70, 100], :9] = math.nan
    show(browser, history_of(norms), tmp_path)
    assert texts(browser, "h1") == ["Trouble began at step 70"]
    assert texts(browser, "#findings td:nth-child(2)") == ["layer, hint", "nan, fact", "nan, fact"]


def test_a_sound_run(browser, tmp_path):
    show(browser, history_of(sound_norms()), tmp_path)
    assert texts(browser, "h1") == ["No trouble found"] and not select(browser, "#suspects")


def test_names_stay_text(browser, tmp_path):
    odd = "</script><b id=x>&amp; <br>'\"%{z} $x$ {0} é"
    norms = sound_norms()
    norms[100, layer(3)] *= 100
    names = [name.replace("blocks", odd) for name in names_of()]
    show(browser, history_of(norms, names=names), tmp_path)
    assert not select(browser, "#x")
    for selector in ("#suspects code", ".y2tick", ".legend2text"):
        assert any(text.startswith(f"{odd}.3") for text in texts(browser, selector)), selector
    assert hover(browser).startswith(odd)


def test_10_000_layers_and_1000_steps_can_be_explored(browser, tmp_path):
    norms = sound_norms(1000, 10_000)
    norms[900:, 7000] *= 1e4
    show(browser, history_of(norms, names=[f"experts.{i}" for i in range(10_000)]), tmp_path)
    assert (tmp_path / "history.html").stat().st_size < 12e6
    assert texts(browser, "#suspects code")[0] == "experts.7000"
    assert "its usual norm" in hover(browser)
    heat = select(browser, ".draglayer .x2y2 .nsewdrag")[0]
    webdriver.ActionChains(browser).drag_and_drop_by_offset(heat, 100, 100).perform()
    span = "const [a, b] = figure.layout.xaxis2.range; return b - a"
    WebDriverWait(browser, 20).until(lambda _: browser.execute_script(span) < 200)
