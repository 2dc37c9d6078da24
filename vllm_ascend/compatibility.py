"""Whether the installed vLLM will do. It reads vLLM's source, and imports none of it.

seams.txt lists each name of vLLM's that the plugin uses, with its parameters in the tested
release. `make seams` writes it.
"""

import ast
import functools
import importlib.metadata
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

TESTED = "0.36.0"
SERIES = TESTED.rpartition(".")[0]
SEAMS = Path(__file__).with_name("seams.txt")


class Definition(NamedTuple):
    module: str
    node: ast.AST


class Source:
    """Looks names up as Python would, through imports and base classes."""

    def __init__(self, *packages: Path) -> None:
        self._packages = {package.name: package for package in packages}
        self._modules: dict[str, Definition | None] = {}
        self._scopes: dict[ast.AST, dict[str, ast.AST]] = {}

    def find(self, name: str) -> Definition | None:
        owner, _, member = name.rpartition(".")
        if module := self._module(name):
            return module
        return self.member(found, member) if owner and (found := self.find(owner)) else None

    def member(self, owner: Definition, name: str) -> Definition | None:
        if owner.node not in self._scopes:
            self._scopes[owner.node] = dict(_bindings(owner.node))
        node = self._scopes[owner.node].get(name)
        if isinstance(node, ast.ImportFrom):
            package = owner.module + ".__init__" * self._folder(owner.module).is_dir()
            parts = package.split(".")[: -node.level] if node.level else []
            alias = next(alias for alias in node.names if (alias.asname or alias.name) == name)
            origin = ".".join(filter(None, [*parts, node.module, alias.name]))
            if origin != f"{owner.module}.{name}" and origin.split(".")[0] in self._packages:
                return self.find(origin)
        if node:
            return Definition(owner.module, node)
        return next(filter(None, (self.member(base, name) for base in self.bases(owner))), None)

    def bases(self, owner: Definition) -> list[Definition]:
        names = (ast.unparse(base).partition("[")[0] for base in getattr(owner.node, "bases", ()))
        found = (self.find(f"{owner.module}.{name}") for name in names)
        return [
            each for each in found if each and each != owner and type(each.node) is ast.ClassDef
        ]

    def _folder(self, module: str) -> Path:
        package, *rest = module.split(".")
        return self._packages[package].joinpath(*rest)

    def _module(self, name: str) -> Definition | None:
        if name not in self._modules:
            files = self._folder(name) / "__init__.py", self._folder(name).with_suffix(".py")
            file = next(filter(Path.exists, files), None)
            self._modules[name] = Definition(name, ast.parse(file.read_bytes())) if file else None
        return self._modules[name]


def _bindings(scope: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    """A later one wins, as when Python runs them. A class's include what it sets on `self`."""
    for node in ast.walk(scope) if isinstance(scope, ast.ClassDef) else ():
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name, node
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name, node
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from ((alias.asname or alias.name, node) for alias in node.names)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id, scope
        elif isinstance(node, ast.stmt | ast.ExceptHandler | ast.Tuple):
            yield from _bindings(node)


def parameters(node: ast.AST) -> str:
    """Their names and order, and which are optional. Empty for anything but a function."""
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return ""
    given = node.args
    names = [each.arg for each in given.posonlyargs + given.args]
    names = [name + "=" * (len(names) - i <= len(given.defaults)) for i, name in enumerate(names)]
    names += ["*"] * bool(given.kwonlyargs and not given.vararg) + ["*args"] * bool(given.vararg)
    keywords = zip(given.kwonlyargs, given.kw_defaults, strict=True)
    names += [each.arg + "=" * bool(default) for each, default in keywords]
    return f"({', '.join(names + ['**kwargs'] * bool(given.kwarg))})"


def vllm_folder() -> Path:
    return Path(importlib.util.find_spec("vllm").origin).parent  # type: ignore[union-attr,arg-type]


def changes(vllm: Path) -> Iterator[str]:
    source = Source(vllm)
    for line in SEAMS.read_text().splitlines():
        name, _, tested = line.partition(" ")
        if (found := source.find(name)) is None:
            yield f"{name} is gone"
        elif (now := parameters(found.node)) != tested:
            yield f"{name} takes {now or 'no call'} in place of {tested or 'no call'}"


@functools.cache
def refusal() -> str | None:
    """Why the installed vLLM cannot serve, in one sentence."""
    installed = importlib.metadata.version("vllm")
    if installed.partition("+")[0] == TESTED:  # The tests have compared it.
        return None
    cause = f"it needs {SERIES}.x"
    if installed.startswith(f"{SERIES}.") and not (cause := next(changes(vllm_folder()), "")):
        return None
    return f"vllm-ascend-spec cannot serve on vLLM {installed}: {cause}, so install vllm=={TESTED}."
