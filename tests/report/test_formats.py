import base64
import csv
import io
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import h5py
import numpy as np
import pytest
from markdown_it import MarkdownIt
from PIL import Image
from report_support import FAILED_NORM, write_run, write_transfer, write_verification

from mlat.artifacts.result_reader import ResultFile
from mlat.report.summary import summarise
from mlat.report.views.gallery import MAX_EXAMPLE_COUNT, select_examples

LABELS = ["<script>", "=1+1", "a_b&c", "$x$", "[b]", "a|b", "café", "猫", r"\input{x}%", "*b*--#1"]

MODEL = "@<i>_m$_$"


class Page(HTMLParser):
    """A page's tags, and its text nodes."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data.strip())


def require_program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def extract_pdf_text(path):
    command = [require_program("pdftotext"), path, "-"]
    return subprocess.run(command, check=True, capture_output=True, encoding="utf-8").stdout


@pytest.fixture
def result_files(cli):
    """Write results for every section, with special characters in the names."""
    metadata = {"labels": LABELS, "model": MODEL}
    sizes = np.append(np.linspace(0.001, 0.02, 29), FAILED_NORM)
    write_transfer(write_run("minimal", sizes, "minimal", **metadata), "=victim", 2)
    for eps in (0.001, 0.01):
        path = write_run(eps, np.where(sizes <= eps, eps, FAILED_NORM), "pgd", eps, **metadata)
        write_verification(path, *LABELS)
    return cli


def test_markdown_escapes_labels(result_files):
    markdown = result_files("report", "--format", "markdown").out
    page = Page(MarkdownIt("commonmark").enable("table").render(markdown))
    assert set(LABELS) <= set(page.texts) and not page.tags & {"script", "i", "em", "a"}
    assert "$x$" not in markdown, "GitHub would set it as mathematics"
    assert "Transfer and its distortions" in markdown and "7% 2/29" in page.texts


def test_csv_has_unique_rows_and_escapes_formulas(result_files):
    rows = list(csv.DictReader(io.StringIO(result_files("report", "--format", "csv").out)))
    assert not any(cell.startswith(tuple("=+-@")) for row in rows for cell in row.values())
    assert {row["attacked_label"].removeprefix("'") for row in rows} == {"", *LABELS}
    transfer = {row["metric"]: row for row in rows if row["section"] == "transfer"}
    success = transfer["success"]
    assert (float(success["value"]), success["count"], success["total"]) == (2 / 29, "2", "29")
    assert float(transfer["linf"]["value"]) == pytest.approx(0.001 + 0.019 / 28 / 2)
    figures = ("value", "count", "total", "low", "high")
    keys = {tuple(cell for name, cell in row.items() if name not in figures) for row in rows}
    assert len(keys) == len(rows)


def test_latex_compiles_and_escapes_labels(result_files):
    result_files("report", "-o", "tables.tex")
    command = [
        require_program("pdflatex"),
        "-halt-on-error",
        "-interaction=batchmode",
        "tables.tex",
    ]
    process = subprocess.run(command, capture_output=True)
    assert process.returncode == 0, Path("tables.log").read_text(errors="replace")[-2000:]
    text = extract_pdf_text("tables.pdf")
    assert [label for label in LABELS if label.isascii() and label not in text] == []
    assert "[U+732B]" in text


def test_plots_preserve_label_text(result_files):
    result_files("report", "--plots", "plots", "--plot-format", "svg")
    texts = {
        text
        for path in Path("plots").iterdir()
        for text in ElementTree.parse(path).getroot().itertext()
    }
    assert {f"{label} (hide)" for label in LABELS} <= texts
    assert any(MODEL in text for text in texts) and "DR_G" in texts
    result_files("report", "--plots", "plots", "--plot-format", "svg", fails="--force")


def test_pdf_plots_replace_missing_glyphs(cli):
    write_run("mim", [0.03, FAILED_NORM, FAILED_NORM] * 3, labels=["$x$", "猫", "café"], model="犬")
    cli("report", "--plots", "plots")
    text = extract_pdf_text(next(Path("plots").glob("weakest-labels-*.pdf")))
    assert all(item in text for item in ("$x$", "[U+732B]", "café", "[U+72AC]", "100% 3/3"))


def test_html_has_all_sections_and_escapes_labels(result_files):
    html = result_files("report", "--format", "html", "--gallery").out
    page = Page(html)
    assert set(LABELS) <= set(page.texts) and "script" not in page.tags and MODEL not in html
    sections = "verdict ranking budget labels transfer detection gallery sample commands"
    assert re.findall(r'<section id="(\w+)"', html) == sections.split()
    commands = [text for text in page.texts if text.startswith("mlat ")]
    assert (
        commands[0].startswith("mlat attack")
        and commands[-1] == "mlat report --format html --gallery"
    )
    (plot, _) = re.findall(r'svg\+xml;base64,([^"]+)', html)
    legend = set(ElementTree.fromstring(base64.b64decode(plot)).itertext())
    assert "hide-single, minimal: 97% 29/30" in legend


def test_html_loads_offline_at_mobile_width(result_files):
    from playwright.sync_api import sync_playwright

    chromium, errors, requested_urls = require_program("chromium"), [], []
    page_url = result_files("report", "-o", "report.html", "--gallery").paths[0].resolve().as_uri()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": 360, "height": 800}, offline=True)
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(page_url)
        page.evaluate("document.querySelectorAll('details').forEach(item => item.open = true)")
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert len(widths) == 2 + 3 * MAX_EXAMPLE_COUNT and all(widths)
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert "<script>" in page.inner_text("#labels")
    assert errors == [] and [url for url in requested_urls if not url.startswith("data:")] == [
        page_url
    ]


def test_gallery_reads_only_selected_rows(cli, monkeypatch):
    path = write_run("mim", [2 / 255] + [FAILED_NORM] * 20, labels=["animal", "cat"])
    write_verification(path, "animal", "cat")
    pixel_rows, column = [], ResultFile.read_column

    def record_read(file, name, *rows):
        actual = column(file, name, *rows)
        pixel_rows.extend([len(actual)] * (name in ("clean", "delta")))
        return actual

    monkeypatch.setattr(ResultFile, "read_column", record_read)
    (example,) = select_examples(summarise())
    assert (example.hidden, example.added, pixel_rows) == (["animal"], [], [1, 1])
    assert example.gain == 127.5 / 2 and "cat" in example.broken_rules[0]
    clean, amplified, adversarial = (
        np.asarray(Image.open(io.BytesIO(png))).transpose(2, 0, 1) for png in example.png_files
    )
    with h5py.File(path) as file:
        assert (clean == file["clean"][0]).all()
        assert (adversarial == clean + file["delta"][0]).all()
        assert (amplified == 255 * (file["delta"][0] > 0)).all()


def test_output_suffix_selects_default_format(cli):
    write_run("mim", [FAILED_NORM])
    starts = {
        "a.MD": "# Rob",
        "a.csv": '"section"',
        "a.tex": r"\doc",
        "a.json": "{",
        "a.html": "<!",
    }
    for name, start in starts.items():
        assert cli("report", "-o", name).paths[0].read_text("utf-8").startswith(start)
    assert cli("report", "-o", "b.md", "--format", "json").paths[0].read_text().startswith("{")
    cli("report", "-o", "a.pdf", fails="No format ends in .pdf")
    cli("report", "--json", "--format", "csv", fails="disagree")
    cli("report", "--plot-format", "svg", fails="--plots")
    cli("report", "--plots", "p", "--plot-format", "png", fails="Unknown plot format")


def test_table_wraps_long_victim_names(cli):
    path = write_run("pgd", [0.01] * 1000, "pgd")
    for victim in ("a" * 45, "b" * 45):
        write_transfer(path, victim, 500)
    text = cli("report").out
    assert max(map(len, text.splitlines())) <= 80 and "…" not in text
    assert re.search(r"^net +pgd +50% 500/1000 +50% 500/1000", text, re.MULTILINE)


@pytest.mark.parametrize(("size", "expected"), [(0.01, " 99-100 "), (FAILED_NORM, " 0-1 ")])
def test_interval_does_not_round_to_certainty(cli, size, expected):
    write_run("mim", [size] * 1000)
    assert expected in cli("report").out


def test_markdown_keeps_joiner_in_label(cli):
    write_run("minimal", [0.01], "minimal", labels=["a\u200cb"])
    assert "| a\u200cb |" in cli("report", "--format", "markdown").out
