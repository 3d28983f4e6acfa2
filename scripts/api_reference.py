"""Writes docs/api.md from the docstrings of the public names.

uv run python scripts/api_reference.py
"""

import ast
import inspect
import re
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path

import offrl
from offrl import kit
from offrl.algorithms import base
from offrl.policy.episodes import Episode

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
HEAD = """# API reference

This page lists every public name. `scripts/api_reference.py` writes it from the docstrings.
The functions take the same options as [the commands](reference.md), and raise `offrl.OffrlError`
for a mistake that you can put right. [A paper from Python](research.md) and
[Adding an algorithm](adding-an-algorithm.md) show them in use.
"""
MEMBERS = {
    "Dataset": "from_arrays select split concatenate relabel named save episode steps episodes "
    "observations next_observations actions rewards terminals timeouts returns lengths "
    "per_episode per_row",
    "Policy": "start predict q_values has_seen save",
    "Evaluation": "returns return_mean return_max score success_rate lengths unfamiliar_share",
    "Transitions": "",
    "Algorithm": "steps batch_size held_out fast presets takes init update sample phases act "
    "history conditioning eligible_rows extras reward_unit inputs",
    "ActorCritic": "actor_loss next_value adam new_critic new_value backup shaped q explore",
    "Spec": "observation_size action_size discrete horizon return_range terminal_share "
    "reward_mean reward_std",
    "Buffer": "transitions windows draw draw_uniformly at extras",
    "Phase": "until",
    **dict.fromkeys(("MLP", "TwinCritic", "EnsembleCritic", "DiscreteQ"), ""),
    "SquashedActor": "gaussian sample error",
}
"""Of classes that also have documented members for offrl's own use."""


@cache
def definitions(module: str, owner: str | None = None) -> dict[str, tuple[ast.AST, str]]:
    """By name, each definition and its docstring, in a module or one of its classes."""
    body = ast.parse(inspect.getsource(__import__(module, fromlist=["_"]))).body
    body = next(x for x in body if getattr(x, "name", "") == owner).body if owner else body
    found = {}
    for node, following in pairwise([*body, None]):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = node, ast.get_docstring(node) or ""
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            text = getattr(following.value, "value", "") if isinstance(following, ast.Expr) else ""
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            found[ast.unparse(target)] = node, inspect.cleandoc(text)
    return found


def signature(name: str, node: ast.AST | None) -> str:
    """Without annotations, which say less than the docstring does."""
    if not isinstance(node, ast.FunctionDef) or "property" in ast.unparse(node.decorator_list):
        return name
    arguments = ast.parse(ast.unparse(node)).body[0].args
    for each in (x for x in ast.walk(arguments) if isinstance(x, ast.arg)):
        each.annotation = None
    owner = "Dataset." if name == "from_arrays" else ""
    return f"{owner}{name}({re.sub(r'^(self|cls)(, |$)', '', ast.unparse(arguments))})"


def members(kind: type) -> dict[str, tuple[ast.AST, str]]:
    """With those that it inherits from offrl. One that has no docstring keeps its base's."""
    found = {}
    for each in reversed(kind.__mro__):
        if each.__module__.startswith("offrl"):
            own = definitions(each.__module__, each.__name__)
            found |= {name: x for name, x in own.items() if x[1] or name not in found}
    return found


def described(prefix: str, name: str, value: object) -> Iterator[str]:
    is_defined = inspect.isclass(value) or inspect.isfunction(value)
    node, text = definitions(value.__module__ if is_defined else base.__name__)[name]
    own = members(value) if inspect.isclass(value) else {}
    assert text, f"{name} has no docstring"
    yield f"### `{prefix}{name}`\n"
    if isinstance(call := own.get("__init__", (node,))[0], ast.FunctionDef) and prefix:
        yield f"```text\n{signature(name, call)}\n```\n"
    elif hasattr(value, "_fields") or name == "DiscreteQ":
        fields = (key for key, (x, _) in own.items() if isinstance(x, ast.AnnAssign))
        yield f"```text\n{name}({', '.join(fields)})\n```\n"
    yield f"{text}\n"
    documented = [key for key in own if own[key][1] and not key.startswith("_")]
    listed = MEMBERS[name].split() if name in MEMBERS else documented
    for key in listed:
        assert own[key][1], f"{name}.{key} has no docstring"
        yield f"- **`{signature(key, own[key][0])}`** {' '.join(own[key][1].split())}"
    yield from [""] * bool(listed)


def text() -> str:
    main = {name: getattr(offrl, name) for name in offrl.__all__ if name != "kit"}
    functions_first = sorted(main, key=lambda name: (name[0].isupper(), name))
    lines = [HEAD, "## The package\n"]
    lines += [x for name in functions_first for x in described("offrl.", name, main[name])]
    lines += described("", "Episode", Episode)
    lines += ["## The kit\n", "Import it with `from offrl import kit`.\n"]
    lines += [x for name in kit.__all__ for x in described("kit.", name, getattr(kit, name))]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(text())
