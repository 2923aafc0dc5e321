import re
import subprocess
import sys

import pytest

import megatron
from tests.harness import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_flag_reference_is_what_help_says():
    fresh = subprocess.check_output([sys.executable, "-m", "docs.make_flags"], cwd=ROOT, text=True)
    assert (ROOT / "docs/flags.md").read_text() == fresh, "run `make docs`"


def test_the_api_page_lists_every_public_name():
    page = (ROOT / "docs/api.md").read_text()
    assert [name for name in megatron.__all__ if f"## `{name}" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
