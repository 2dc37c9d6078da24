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
            for member in node.body:
                target = getattr(member, "targets", [getattr(member, "target", member)])[0]
                words.add(getattr(target, "name", getattr(target, "id", "")))
    return words


def _spelled(tree: ast.Module) -> Iterator[str]:
    """Full names: imported, reached from an import by dots, or written in a string."""
    imported, strings = {}, {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            imported |= {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
    yield from imported.values()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            root, _, rest = ast.unparse(node).partition(".")
            if root in imported and re.fullmatch(r"[\w.]+", rest):
                yield f"{imported[root]}.{rest}"
        elif isinstance(node, ast.Assign) and (text := _text(node.value, strings)):
            strings[ast.unparse(node.targets[0])] = text
        elif re.fullmatch(r"vllm\.[\w.:]+", text := _text(node, strings)):
            yield text.replace(":", ".")


def _text(node: ast.AST, strings: dict[str, str]) -> str:
    if isinstance(node, ast.JoinedStr):
        return "".join(_text(part, strings) for part in node.values)
    if isinstance(node, ast.FormattedValue):
        return strings.get(ast.unparse(node.value), "?")
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def _ancestry(source: Source, found: Definition) -> Iterator[Definition]:
    """The class and its bases, up to the first that are vLLM's."""
    yield found
    for base in [] if _is_vllms(found.module) else source.bases(found):
        yield from _ancestry(source, base)


def _types(source: Source, found: Definition) -> Iterator[Definition]:
    """The classes that a field is annotated with, or that an attribute is made from."""
    if isinstance(found.node, ast.Attribute):
        stores = (n for n in ast.walk(source.find(found.module).node) if hasattr(n, "value"))
        statement = next((n for n in stores if found.node in ast.iter_child_nodes(n)), None)
    else:
        statement = found.node
    maker = getattr(getattr(statement, "value", None), "func", None)
    for hint in filter(None, [getattr(statement, "annotation", None), maker]):
        for name in re.findall(r"[A-Z]\w+", ast.unparse(hint)):
            if (kind := source.find(f"{found.module}.{name}")) and type(kind.node) is ast.ClassDef:
                yield kind


def _used_by(source: Source, module: Definition) -> Iterator[str]:
    spelled = [name for name in _spelled(module.node) if name.startswith("vllm")]
    yield from filter(_is_vllms, spelled)
    found = [source.find(name) for name in spelled]
    found += [Definition(module.module, node) for node in module.node.body]
    classes = [each for each in found if each and isinstance(each.node, ast.ClassDef)]
    words, reached = _words(module.node) | {"__init__"}, []
    for each in (ancestor for start in classes for ancestor in _ancestry(source, start)):
        if _is_vllms(each.module):
            reached.append(each)
        else:  # A mixin overrides members of classes that only its users name.
            words |= _words(each.node)
    made = {ast.unparse(n.func) for n in ast.walk(module.node) if isinstance(n, ast.Call)}
    made |= {base.node.name for each in classes for base in source.bases(each)}
    for owner in reached:  # It grows.
        for word in words - (set() if owner.node.name in made else {"__init__"}):
            if member := source.member(owner, word):
                yield f"{owner.module}.{owner.node.name}.{word}"
                reached += {kind for kind in _types(source, member) if kind not in reached}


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
    found = {name: source.find(name) for name in sorted(names)}
    return "".join(f"{n} {parameters(f.node)}".strip() + "\n" for n, f in found.items() if f)


if __name__ == "__main__":
    SEAMS.write_text(seams())
