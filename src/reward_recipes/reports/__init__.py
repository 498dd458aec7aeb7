"""How a command hands over its result: JSON for programs, and a page for people.

Each page is one HTML file without scripts, and everything in it from the user is escaped.
"""

import json
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from reward_recipes.storage.outputs import OutputFolder, write_versioned

FORMAT_VERSION = 1
REPORT = "report.html"
Json = dict[str, Any]


def publish(
    output: OutputFolder,
    out: Path,
    results: Json,
    page: str,
    rows: Mapping[str, Iterable[Json]],
    ascii_only: bool = True,
) -> None:
    """Replace what the claimed folder `out` holds. `rows` has the content of each JSON Lines file, by its name."""
    with output.staged(out) as stage:
        for name, lines in rows.items():
            with (stage / name).open("w", encoding="utf-8") as file:
                file.writelines(json.dumps(line, ensure_ascii=ascii_only) + "\n" for line in lines)
        # JSON can hold half of a surrogate pair, which UTF-8 cannot.
        (stage / REPORT).write_text(page, encoding="utf-8", errors="replace")
        write_versioned(stage / output.marker, FORMAT_VERSION, results)
    print(f"Report: {out / REPORT}")


def render(template: str, **values: Any) -> str:
    """Fill in a file of `templates/`. A page takes at least a `conclusion`, and `results` that have `notes`."""
    return _environment().get_template(template).render(values)


@cache
def _environment() -> Environment:
    from reward_recipes.reports import conversation  # slow to import, and not every command writes a page

    loader = PackageLoader(__name__)
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.globals["chat"] = conversation
    environment.filters |= {"thousands": "{:,}".format, "with_code": _with_code}
    return environment


def _with_code(sentence: str) -> Markup:
    """Show the parts of one of our sentences that stand in backticks as code."""
    parts = sentence.split("`")
    return Markup("").join(
        Markup("<code>{}</code>").format(part) if index % 2 else escape(part) for index, part in enumerate(parts)
    )
