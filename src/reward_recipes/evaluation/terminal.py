"""The tables that `eval` and `compare` print."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from reward_recipes.evaluation import wording
from reward_recipes.evaluation.comparison import Comparison
from reward_recipes.evaluation.metrics import Summary


def print_summary(summary: Summary) -> None:
    table = _table("", "%", "95% interval", "Count")
    for heading, keys in wording.grouped(summary.figures, summary.benchmark).items():
        table.add_section()
        table.add_row(_text(heading, "bold"))
        for key in keys:
            figure = summary.figures[key]
            name = _text(f"  {wording.name_of(key)}")
            table.add_row(name, wording.number(figure.value, key), wording.span(figure, key), f"{figure.count:,}")
    _print(summary, table, summary.notes + ([summary.against_length.verdict()] if summary.against_length else []))


def print_comparison(comparison: Comparison) -> None:
    first, *others = comparison.entries
    table = _table("", "%", "95% interval", "Minus A", "95% interval", "")
    for key in comparison.main_keys:
        table.add_section()
        table.add_row(_text(wording.name_of(key), "bold"))
        for entry in comparison.entries:
            figure = entry.figures[key]
            cells = [wording.number(figure.value), wording.span(figure)]
            if entry in others:
                change = entry.minus(first, key)
                cells += [wording.points(change.value), wording.points_span(change), wording.verdict(change)]
            # Names can be long, so they are spelt out once.
            table.add_row(f"  {entry.letter}", *cells)
    legend = [f"{entry.letter}  {entry.name}" for entry in comparison.entries]
    if settings := comparison.differing_settings:
        legend.append("Settings that differ:")
        for setting, values in settings.items():
            shown = (f"{entry.letter} {value}" for entry, value in zip(comparison.entries, values, strict=True))
            legend.append(f"  {setting}: {', '.join(shown)}")
    _print(comparison, table, comparison.notes + comparison.verdicts, legend)


def _table(first: str, *others: str) -> Table:
    table = Table(box=box.HORIZONTALS, pad_edge=False, padding=(0, 1, 0, 0))
    table.add_column(first, overflow="fold")
    for heading in others:
        table.add_column(heading, justify="right", no_wrap=True)
    return table


def _text(words: str, style: str = "") -> Text:
    """Return text from the user's files in which neither Rich's markup nor the terminal's escape codes can act."""
    return Text("".join(letter if letter.isprintable() else "?" for letter in words), style)


def _print(subject: Summary | Comparison, table: Table, notes: list[str], legend: list[str] | None = None) -> None:
    console = Console(highlight=False)
    title = f"{subject.benchmark.title}{' (partial)' if subject.partial else ''}, {subject.rows:,} rows"
    console.print(_text(title, "bold"), *map(_text, legend or []), sep="\n", soft_wrap=True)
    console.print(table)
    for note in notes:
        console.print(_text(note), soft_wrap=True)
