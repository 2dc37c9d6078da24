"""Usage: make seams

Writes vllm_ascend/seams.txt, the names of vLLM's that the plugin uses. It has no types to go by,
so it errs towards more: a member counts if a file can reach its class and spells its name.
"""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

import vllm_ascend
from vllm_ascend.compatibility import SEAMS, Definition, Source, parameters, vllm_folder
from vllm_ascend.deployment.settings.rules import Ignored, Nested, Refused
from vllm_ascend.deployment.settings.table import TABLE

PACKAGE = Path(vllm_ascend.__file__).parent


def _is_vllms(name: str) -> bool:
    return name.split(".")[0] == "vllm"


def _words(tree: ast.AST) -> set[str]:
    """What could be the name of a member."""
    words = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            words.add(node.attr)
        elif isinstance(node, ast.keyword) and node.arg:
            words.add(node.arg)
        elif isinstance(node, ast.ClassDef):
            words.update(_declared(node))
    return words


def _declared(node: ast.ClassDef) -> Iterator[str]:
    for member in node.body:
        match member:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                yield name
            case ast.Assign([ast.Name(name), *_]) | ast.AnnAssign(ast.Name(name)):
                yield name


def _spelled(tree: ast.Module) -> Iterator[str]:
    """Full names: imported, reached from an import by dots, or written in a string."""
    imported = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                imported[alias.asname or alias.name] = f"{node.module}.{alias.name}"
    yield from imported.values()

    strings: dict[str, str] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            root, _, rest = ast.unparse(node).partition(".")
            if root in imported and re.fullmatch(r"[\w.]+", rest):
                yield f"{imported[root]}.{rest}"
        elif isinstance(node, ast.Assign) and (text := _text(node.value, strings)):
            strings[ast.unparse(node.targets[0])] = text
        else:
            text = _text(node, strings)
            if re.fullmatch(r"vllm\.[\w.:]+", text):
                yield text.replace(":", ".")


def _text(node: ast.AST, strings: dict[str, str]) -> str:
    """The value of a string or an f-string, given those that were assigned before it."""
    if isinstance(node, ast.JoinedStr):
        return "".join(_text(part, strings) for part in node.values)
    if isinstance(node, ast.FormattedValue):
        return strings.get(ast.unparse(node.value), "?")
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def _ancestry(source: Source, found: Definition) -> Iterator[Definition]:
    """The class and its bases, up to the first that are vLLM's."""
    yield found
    if not _is_vllms(found.module):
        for base in source.bases(found):
            yield from _ancestry(source, base)


def _types(source: Source, member: Definition) -> Iterator[Definition]:
    """The classes that a field is annotated with, or that an attribute is made from."""
    statement = _statement_of(source, member)
    hints = []
    if isinstance(statement, ast.AnnAssign):
        hints.append(statement.annotation)
    value = getattr(statement, "value", None)
    if isinstance(value, ast.Call):
        hints.append(value.func)
    for hint in hints:
        for name in re.findall(r"[A-Z]\w+", ast.unparse(hint)):
            found = source.find(f"{member.module}.{name}")
            if found and isinstance(found.node, ast.ClassDef):
                yield found


def _statement_of(source: Source, member: Definition) -> ast.AST | None:
    """An attribute that is set on `self` is only the target of its statement."""
    if not isinstance(member.node, ast.Attribute):
        return member.node
    for node in ast.walk(source.find(member.module).node):
        if hasattr(node, "value") and member.node in ast.iter_child_nodes(node):
            return node
    return None


def _used_by(source: Source, module: Definition) -> Iterator[str]:
    spelled = [name for name in _spelled(module.node) if name.startswith("vllm")]
    yield from filter(_is_vllms, spelled)

    in_scope = [source.find(name) for name in spelled]
    in_scope += [Definition(module.module, node) for node in module.node.body]
    classes = [found for found in in_scope if found and isinstance(found.node, ast.ClassDef)]
    words = _words(module.node) | {"__init__"}
    reached = []
    for start in classes:
        for ancestor in _ancestry(source, start):
            if _is_vllms(ancestor.module):
                reached.append(ancestor)
            else:  # A mixin overrides members of classes that only its users name.
                words |= _words(ancestor.node)

    # A constructor counts only for a class that is called or derived from.
    calls = [node for node in ast.walk(module.node) if isinstance(node, ast.Call)]
    constructed = {ast.unparse(call.func) for call in calls}
    constructed |= {base.node.name for found in classes for base in source.bases(found)}
    for owner in reached:  # The list grows as members lead to further classes.
        for word in words:
            if word == "__init__" and owner.node.name not in constructed:
                continue
            if member := source.member(owner, word):
                yield f"{owner.module}.{owner.node.name}.{word}"
                reached += {found for found in _types(source, member) if found not in reached}


def _settings(source: Source) -> Iterator[str]:
    """The settings table reads these by name, at every start."""
    for owner, rules in TABLE.items():
        found = source.find(f"vllm.config.{owner}")
        for rule in rules:
            if isinstance(rule, Nested | Ignored | Refused):
                yield from (f"{found.module}.{owner}.{name}" for name in rule.fields.split())


def seams() -> str:
    source = Source(vllm_folder(), PACKAGE)
    names = set(_settings(source))
    for file in PACKAGE.rglob("*.py"):
        module = ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts)
        names.update(_used_by(source, source.find(module.removesuffix(".__init__"))))
    lines = []
    for name in sorted(names):
        if found := source.find(name):
            lines.append(f"{name} {parameters(found.node)}".strip() + "\n")
    return "".join(lines)


if __name__ == "__main__":
    SEAMS.write_text(seams())
