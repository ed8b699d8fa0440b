"""Every link in the manual, and every page that a source file names, leads somewhere."""

import re
import subprocess
from collections import Counter

import pytest
from harness import ROOT

FENCED_CODE = re.compile(r"^ *```.*?^ *```", re.DOTALL | re.MULTILINE)
LINK = re.compile(r"\]\(([^)\s]+)\)")
NAMED_PAGE = re.compile(r"\bdocs/[a-z/-]+\.md(?:#[\w-]+)?")


@pytest.fixture(scope="module")
def files():
    listing = subprocess.run(
        ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    if listing.returncode != 0:
        pytest.skip("needs a git checkout")
    return [ROOT / name for name in listing.stdout.split("\0") if (ROOT / name).is_file()]


def prose(page):
    return FENCED_CODE.sub("", page.read_text())


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    seen = Counter()
    for heading in re.findall(r"^#+ (.*)", prose(page), re.MULTILINE):
        anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
        seen[anchor] += 1


def resolves(target, anchor):
    return target.exists() and (not anchor or anchor in anchors(target))


def relative_links(page):
    """Each link as written, with the file and the anchor that it names."""
    for link in LINK.findall(re.sub(r"`[^`\n]*`", "", prose(page))):
        if "://" not in link:
            name, _, anchor = link.partition("#")
            yield link, (page.parent / name).resolve() if name else page, anchor


def test_a_missing_page_or_anchor_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    links = ["#a-runs-infer", "page.md#a-runs-infer-1", "#comment", "page.md#gone", "gone.md"]
    text = "# A run's `infer`\n## A run's `infer`\n```sh\n# comment\n```\n"
    page.write_text(text + " ".join(f"[`text`]({link})" for link in links))
    assert [link for link, *place in relative_links(page) if not resolves(*place)] == links[2:]


def test_every_relative_link_resolves(files):
    broken = [
        f"{page.relative_to(ROOT)}: {link}"
        for page in files
        if page.suffix == ".md"
        for link, *place in relative_links(page)
        if not resolves(*place)
    ]
    assert not broken, "\n".join(broken)


def test_every_page_that_a_source_names_exists(files):
    broken = []
    for file in files:
        for named in NAMED_PAGE.findall(file.read_text(errors="replace")):
            name, _, anchor = named.partition("#")
            if not resolves(ROOT / name, anchor):
                broken.append(f"{file.relative_to(ROOT)}: {named}")
    assert not broken, "\n".join(broken)


def test_the_readme_links_every_page():
    linked = {target for _, target, _ in relative_links(ROOT / "README.md")}
    assert set((ROOT / "docs").rglob("*.md")) - linked == set()
