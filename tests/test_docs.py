import re
import shutil
from pathlib import Path

import pytest

import mnnjax
from mnnjax.frontend.options import Options

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def examples(name):
    return re.findall(r"^```python\n(.*?)^```", PAGES[name].read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("name", [name for name in PAGES if examples(name)])
def test_the_examples_of_a_page_run_in_order(name, tmp_path, monkeypatch):
    shutil.copyfile(mnnjax.demo.MODEL_PATH, tmp_path / "model.mnn")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for example in examples(name):
        exec(compile(example, name, "exec"), names)
    assert names["mnnjax"] is mnnjax


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", PAGES[name].read_text())
    assert [target for target in targets if not (PAGES[name].parent / target).exists()] == []


def test_the_reference_names_everything_public():
    methods = (name for name in dir(mnnjax.Model) if not name.startswith("_"))
    words = set(re.findall(r"\w+", PAGES["api.md"].read_text()))
    assert {*mnnjax.__all__, *methods, *mnnjax.RULES, *vars(Options())} <= words


def test_the_readme_lists_every_page():
    assert {f"docs/{name}" for name in PAGES if name != "README.md"} <= set(
        re.findall(r"docs/[\w.-]+", PAGES["README.md"].read_text())
    )
