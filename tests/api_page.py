"""Writes docs/api.md from the docstrings: python -m tests.api_page"""

import inspect
import re
import textwrap
from pathlib import Path

import jgraph as jg

PAGE = Path(__file__).parent.parent / "docs" / "api.md"
HEADER = """# API reference

Generated from the docstrings by `python -m tests.api_page`. [Stream](stream.md) lists the layers, [Ops](ops.md)
the ops, and [Architecture](architecture.md) explains `jg.targets`.
"""
SECTION = re.compile(r"^(Args|Attributes|Returns|Raises|Example):\n((?:(?: .*)?\n)*)", re.MULTILINE)


def call(name, value):
    """The name with its parameters and their defaults. Types are left to editors, where they are links."""
    if inspect.isclass(value) and issubclass(value, BaseException):
        return name
    signature = inspect.signature(value)
    shown = [each for each in signature.parameters.values() if each.name != "self" and not each.name.startswith("_")]
    parameters = [each.replace(annotation=each.empty) for each in shown]
    return f"{name}{signature.replace(parameters=parameters, return_annotation=signature.empty)}"


def section(match):
    title, body = match[1], textwrap.dedent(match[2]).strip()
    if title == "Example":
        return f"```pycon\n{body}\n```\n\n"
    if title in ("Returns", "Raises"):
        return f"**{title}** {body}\n\n"
    return re.sub(r"^(\S[^:\n]*):", r"- `\1`:", body, flags=re.MULTILINE).replace("\n    ", "\n  ") + "\n\n"


def methods(cls):
    """A line for each public method and property that has a docstring."""
    for name, member in vars(cls).items():
        is_property = isinstance(member, property) or hasattr(member, "attrname")
        if not name.startswith("_") and (is_property or inspect.isroutine(getattr(cls, name))) and member.__doc__:
            summary = " ".join(inspect.getdoc(member).partition("\n\n")[0].split())
            yield f"- `.{name if is_property else call(name, getattr(cls, name))}`: {summary}\n"


def entry(name, value):
    text = SECTION.sub(section, inspect.getdoc(value) + "\n").strip()
    listed = "".join(methods(value)) if inspect.isclass(value) else ""
    return f"### {name}\n\n`{call(name, value)}`\n\n{text}\n\n{listed}".strip() + "\n"


def page():
    parts = [HEADER]
    for module in (jg, jg.data, jg.display, jg.numerics, jg.zoo):
        prefix = module.__name__.replace("jgraph", "jg")
        parts.append(f"## {prefix}\n")
        for name in sorted(module.__all__, key=str.lower):
            if inspect.isfunction(value := getattr(module, name)) or inspect.isclass(value):
                parts.append(entry(f"{prefix}.{name}", value))
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
