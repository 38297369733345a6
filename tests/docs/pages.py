"""Reads the code blocks and the commands out of the README and the docs."""

import re
from typing import NamedTuple

from helpers import ROOT
from markdown_it import MarkdownIt

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


class Block(NamedTuple):
    language: str
    text: str

    @property
    def commands(self):
        """Lists the commands of a shell block, or those that follow a `$ ` in sample output."""
        text = self.text.replace("\\\n", "")
        lines = text.splitlines() if self.language == "sh" else re.findall(r"(?m)^\$ (.*)", text)
        uncommented = (re.sub(r"(^|\s)#( .*|$)", "", line) for line in lines)
        return [each.strip() for line in uncommented for each in line.split("&&") if each.strip()]

    @property
    def file_name(self):
        """Returns the name in a first line such as `# search.yaml`, if there is one."""
        found = re.match(r"# (\S+\.(?:yaml|py))\b", self.text)
        return found and found[1]


def _tokens(page):
    return MarkdownIt().parse(page.read_text(encoding="utf-8"))


def blocks(page):
    return [Block(each.info, each.content) for each in _tokens(page) if each.tag == "code"]


def code(page, language):
    return [block.text for block in blocks(page) if block.language == language]


def commands(page):
    return [command for block in blocks(page) for command in block.commands]


def inline_code(page):
    parts = (part for token in _tokens(page) for part in token.children or ())
    return [part.content for part in parts if part.type == "code_inline"]
