"""A MkDocs hook, so that the same links work in a checkout and on the site.

MkDocs knows only docs/. This adds the pages at the top of the checkout, and a page for each file and folder of
examples/, and points each link at the site's copy of its target. A link to anything else fails the build.
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
TOP = ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for name in TOP:
        files.append(File.generated(config, name, abs_src_path=str(ROOT / name)))
    for path in sorted((ROOT / "examples").iterdir()):
        listed = InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, _on_site(path), content=_listing(path), inclusion=listed))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    if not page.file.abs_src_path:
        return markdown
    in_checkout, on_site = Path(page.file.abs_src_path).parent, Path(page.file.src_uri).parent

    def moved(link: re.Match[str]) -> str:
        return os.path.relpath(_on_site((in_checkout / link[0]).resolve()), on_site)

    markdown = re.sub(r"(?<=\]\()[\w./-]+(?=[#)])", moved, markdown)
    # In a table, git hosts need the backslash of `a\|b`, and MkDocs would show it.
    return re.sub(
        r"(?m)^\|.*", lambda row: re.sub(r"`.*?`", lambda code: code[0].replace(r"\|", "|"), row[0]), markdown
    )


def _on_site(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return str(path.relative_to(DOCS))
    return os.path.relpath(path, ROOT) + ("" if path.suffix == ".md" else ".md")


def _listing(path: Path) -> str:
    if path.is_file():
        return f"# {path.relative_to(ROOT)}\n\n````\n{path.read_text()}````\n\n"
    return f"# {path.relative_to(ROOT)}\n\n" + "".join(
        f"#{_listing(each)}" for each in sorted(path.iterdir()) if each.is_file()
    )
