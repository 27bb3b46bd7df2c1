"""The code blocks of docs/integrations.md and docs/post-training.md."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def block(heading, language="python", page="integrations"):
    """The first block in this language after the heading."""
    text = (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8")
    return re.search(rf"^#+ {heading}\n.*?^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)[1]


def run(heading, page="integrations", **names):
    """The names that are set once the block has run."""
    exec(compile(block(heading, page=page), f"docs/{page}.md: {heading}", "exec"), names)
    return names
