"""Files of settings: YAML as people write it."""

import re
from pathlib import Path
from typing import Any

import yaml

from reward_recipes.errors import UserError

LARGEST_FILE = 2**20


class _Loader(yaml.SafeLoader):
    """Reads scalars as YAML 1.2 does: `1e-6` is a number, while `no` and `12:00:00` are text."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):  # a few lines of them can stand for gigabytes
            raise yaml.MarkedYAMLError(problem="aliases are not allowed", problem_mark=self.peek_event().start_mark)
        return super().compose_node(parent, index)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"`{key.value}` is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise UserError(f"{path} is larger than 1 MiB, which no file of settings is. Check the name.")
        return _decode(path.read_bytes())
    except OSError as error:
        raise UserError(
            f"Cannot read {path}: {error.strerror}. `reward-recipes init .` writes the shipped files."
        ) from None


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = yaml.load(read_text(path).replace("\N{NO-BREAK SPACE}", " "), _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path}, line {line}: {error.problem}. Write one `key: value` a line.") from None
    except (yaml.YAMLError, RecursionError):
        raise UserError(f"{path} is not YAML. Write one `key: value` a line.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} holds no settings. Write one `key: value` a line.")
    return {str(key): value for key, value in content.items()}


def parse_value(text: str) -> Any:
    """One value, typed as it would be in such a file."""
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError:
        return text


def _decode(raw: bytes) -> str:
    try:
        return raw.decode("utf-16" if raw.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")
