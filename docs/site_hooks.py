"""MkDocs hooks that bring the examples, the changelog and CONTRIBUTING.md into the manual's site.

The pages are written to be read in the repository too, so their links to those files are rewritten here.
"""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
PAGES = {"CHANGELOG.md": "changelog.md", "CONTRIBUTING.md": "contributing.md"}
LANGUAGES = {".py": "python", ".toml": "toml", ".service": "ini"}


def on_config(config):
    # These are the anchors that GitHub makes from headings, so one link works in both places.
    config.mdx_configs["toc"]["slugify"] = lambda text, _: re.sub(r"[^\w\- ]", "", text.lower()).replace(
        " ", "-"
    )


def on_files(files, config):
    for name, page in PAGES.items():
        text = (ROOT / name).read_text(encoding="utf-8")
        text = re.sub(r"\]\((?!https:|#)", "](../", text).replace("](../docs/", "](")
        files.append(File.generated(config, page, content=text))
    for path in sorted((ROOT / "examples").glob("*.*")):
        text = f"# examples/{path.name}\n\n````{LANGUAGES[path.suffix]}\n{path.read_text(encoding='utf-8')}````\n"
        files.append(File.generated(config, f"examples/{path.name}.md", content=text))


def on_page_markdown(markdown, **_):
    for name, page in PAGES.items():
        markdown = markdown.replace(f"](../{name}", f"]({page}")
    markdown = re.sub(r"\]\(\.\./(examples/[^)]+)\)", r"](\1.md)", markdown)
    # GitHub needs a bar to be escaped within a table's code, where Python-Markdown would show the backslash.
    return re.sub(r"`[^`\n]*`", lambda code: code[0].replace("\\|", "|"), markdown)
