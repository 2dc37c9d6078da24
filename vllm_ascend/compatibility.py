"""Whether the installed vLLM will do. It reads vLLM's source, and imports none of it.

seams.txt lists each name of vLLM's that the plugin uses, with its parameters in the tested
release. `make seams` writes it.

griffe could look the names up, but it loads the whole of vLLM first, and this runs in every process
at start-up. `Source` parses only the modules that it is asked about.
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
        if module := self._module(name):
            return module
        owner_name, _, member_name = name.rpartition(".")
        owner = self.find(owner_name) if owner_name else None
        return self.member(owner, member_name) if owner else None

    def member(self, owner: Definition, name: str) -> Definition | None:
        if owner.node not in self._scopes:
            self._scopes[owner.node] = dict(_bindings(owner.node))
        node = self._scopes[owner.node].get(name)
        if isinstance(node, ast.ImportFrom):
            origin = self._origin(owner.module, node, name)
            imports_itself = origin == f"{owner.module}.{name}"
            if not imports_itself and origin.split(".")[0] in self._packages:
                return self.find(origin)
        if node is not None:
            return Definition(owner.module, node)
        for base in self.bases(owner):
            if inherited := self.member(base, name):
                return inherited
        return None

    def bases(self, owner: Definition) -> list[Definition]:
        """The base classes that are defined in these packages."""
        if not isinstance(owner.node, ast.ClassDef):
            return []
        bases = []
        for expression in owner.node.bases:
            name = ast.unparse(expression).partition("[")[0]  # Without a generic's arguments.
            base = self.find(f"{owner.module}.{name}")
            if base and base != owner and isinstance(base.node, ast.ClassDef):
                bases.append(base)
        return bases

    def _origin(self, module: str, statement: ast.ImportFrom, name: str) -> str:
        """The full name of what this import, in `module`, binds to `name`."""
        parts = []
        if statement.level:  # Its dots count up from the file that holds it.
            file = f"{module}.__init__" if self._folder(module).is_dir() else module
            parts = file.split(".")[: -statement.level]
        if statement.module:
            parts.append(statement.module)
        alias = next(alias for alias in statement.names if (alias.asname or alias.name) == name)
        return ".".join([*parts, alias.name])

    def _folder(self, module: str) -> Path:
        package, *rest = module.split(".")
        return self._packages[package].joinpath(*rest)

    def _module(self, name: str) -> Definition | None:
        if name not in self._modules:
            self._modules[name] = None
            folder = self._folder(name)
            for file in (folder / "__init__.py", folder.with_suffix(".py")):
                if file.exists():
                    self._modules[name] = Definition(name, ast.parse(file.read_bytes()))
                    break
        return self._modules[name]


def _bindings(scope: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    """The names that a scope binds, in order, so that a later one wins as it does in Python.

    A class also binds whatever its methods set on `self`.
    """
    if isinstance(scope, ast.ClassDef):
        for node in ast.walk(scope):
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
    """A function's parameters in order, with "=" after the optional ones. Otherwise it is empty."""
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return ""
    signature = node.args
    positional = signature.posonlyargs + signature.args
    num_required = len(positional) - len(signature.defaults)
    names = [parameter.arg for parameter in positional[:num_required]]
    names += [f"{parameter.arg}=" for parameter in positional[num_required:]]
    if signature.vararg:
        names.append("*args")
    elif signature.kwonlyargs:
        names.append("*")
    for parameter, default in zip(signature.kwonlyargs, signature.kw_defaults, strict=True):
        names.append(parameter.arg if default is None else f"{parameter.arg}=")
    if signature.kwarg:
        names.append("**kwargs")
    return f"({', '.join(names)})"


def vllm_folder() -> Path:
    spec = importlib.util.find_spec("vllm")
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent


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
    if installed.startswith(f"{SERIES}."):
        cause = next(changes(vllm_folder()), None)
        if cause is None:
            return None
    else:
        cause = f"it needs {SERIES}.x"
    return f"vllm-ascend-spec cannot serve on vLLM {installed}: {cause}, so install vllm=={TESTED}."
