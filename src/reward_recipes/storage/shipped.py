"""The recipes, configs, prep scripts, reward client and manual that ship with the package."""

import shutil
from filecmp import cmp
from pathlib import Path

from reward_recipes.errors import UserError
from reward_recipes.storage.outputs import move_aside

FOLDERS = ("recipes", "accelerate_configs", "collect_configs", "data_prep")
CLIENT = Path(__file__).parents[1] / "rl" / "reward_client.py"


def starter_folder() -> Path:
    """Return the folder of shipped files: inside an installed package, or else the root of the checkout."""
    package = Path(__file__).parents[1]
    return package / "shipped" if (package / "shipped").is_dir() else package.parents[1]


def write_starter_files(target: Path, overwrite: bool) -> list[Path]:
    """Copy them into `target`, and return those that were written. `overwrite` moves edited copies aside."""
    root = starter_folder()
    originals = [path for folder in FOLDERS for path in sorted((root / folder).iterdir()) if path.is_file()]
    copies = {target / path.relative_to(root): path for path in originals}
    copies[target / CLIENT.name] = CLIENT
    pending = {copy: path for copy, path in copies.items() if not (copy.is_file() and cmp(copy, path, shallow=False))}
    edited = [copy for copy in pending if copy.exists()]
    if edited and not overwrite:
        names = ", ".join(map(str, edited))
        raise UserError(f"These differ from the shipped files: {names}. Move them, or pass --overwrite.")
    try:
        for folder in dict.fromkeys(copy.parent for copy in edited):
            move_aside(folder, [copy for copy in edited if copy.parent == folder])
        for copy, path in pending.items():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
    except OSError as error:
        raise UserError(f"Cannot write {error.filename}: {error.strerror}. Name another folder.") from None
    return list(pending)


def manual_page(name: str | None) -> str:
    """Return a page of the manual, or without `name` the list of pages."""
    pages = {path.stem: path.read_text(encoding="utf-8") for path in sorted((starter_folder() / "docs").glob("*.md"))}
    if name is None:
        return "\n".join(f"{page:14}{text.splitlines()[0].lstrip('# ')}" for page, text in pages.items())
    if name not in pages:
        raise UserError(f"The manual has no page `{name}`. Choose among {', '.join(pages)}.")
    return pages[name]
