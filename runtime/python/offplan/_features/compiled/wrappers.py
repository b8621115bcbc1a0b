"""Inductor's wrapper is a Python function that allocates, launches one kernel after another, and frees. This gives it a
call before and after each launch. Its kernels, their arguments' memory and their order stay as they are."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any

GRAPH, PASS = "__offplan_graph__", "__offplan_pass__"
# These look at no values.
IDLE = re.compile(r"assert_\w+|empty_strided\w*|reinterpret_tensor|args\.clear|\w+\.(size|stride)")
FUSED_TRITON = re.compile(r"triton_(poi|red|per)_")


@dataclass
class Wrapper:
    code: CodeType
    kind: str  # forward, backward or inference
    are_given: list[bool]  # For each output: it is not None.


@dataclass
class Launch:
    statement: ast.stmt
    reads: list[str]  # The variables that it is given.
    last: ast.stmt  # Of those that follow and only name, check or free tensors.
    alive: dict[str, str] = field(default_factory=dict)  # After that, a variable for each allocation.


def readers_in(module: ast.Module, loaded: dict[str, Any]) -> dict[str, tuple[bool, ...]]:
    """For each kernel that Inductor has written, which arguments it only reads."""
    found = {}
    for node in module.body:
        match node:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(_, "cpp_pybinding"), [ast.List(types), *_])):
                found[name] = tuple(str(ast.literal_eval(one)).startswith("const ") for one in types)
    for name, kernel in loaded.items():
        if FUSED_TRITON.match(name) and hasattr(kernel, "mutated_arg_names"):
            written = kernel.mutated_arg_names
            found[f"{name}.run"] = tuple(n.startswith("in_ptr") and n not in written for n in kernel.fn.arg_names)
    return found


def names_in(node: ast.AST, use: type) -> list[str]:
    return list(dict.fromkeys(n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, use)))


def flattened(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in body:
        yield from flattened(statement.body) if isinstance(statement, ast.With) else (statement,)


def viewed(value: ast.expr) -> str | None:
    """The variable whose memory an expression stands for."""
    match value:
        case ast.Name(name) | ast.Call(ast.Name("reinterpret_tensor"), [ast.Name(name), *_]):
            return name
    return None


def is_launch(statement: ast.stmt) -> bool:
    calls = (node for node in ast.walk(statement) if isinstance(node, ast.Call))
    return not isinstance(statement, ast.Return) and any(not IDLE.fullmatch(ast.unparse(c.func)) for c in calls)


class Flow:
    """Follows each allocation, which has the name of its first variable, through the function."""

    def __init__(self, function: ast.FunctionDef) -> None:
        self.homes: dict[str, str] = {}  # Of the variables that are bound.
        self.latest: dict[str, int] = {}  # The last launch that touches each allocation.
        self.launches: list[Launch] = []
        self.outputs: list[str | None] = []
        self.are_given: list[bool] = []
        self.inputs: set[str] = set()
        is_trailing = False
        for statement in flattened(function.body):
            reads = [name for name in names_in(statement, ast.Load) if name in self.homes]
            if reads and is_launch(statement):
                self.launches.append(Launch(statement, reads, statement))
                self.latest |= dict.fromkeys(map(self.homes.__getitem__, reads), len(self.launches) - 1)
                is_trailing = True
            elif isinstance(statement, ast.Return) or "empty_strided" in ast.unparse(statement) or is_launch(statement):
                is_trailing = False
            self.follow(statement)
            if is_trailing:
                self.launches[-1].last = statement
                self.launches[-1].alive = {home: name for name, home in self.homes.items()}

    def follow(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Return(ast.Tuple(values)):
                self.outputs = [self.homes.get(viewed(value) or "") for value in values]
                self.are_given = [not isinstance(value, ast.Constant) for value in values]
            case ast.Assign([ast.Name(name)], value) if viewed(value) in self.homes:
                self.homes[name] = self.homes[viewed(value) or ""]
            case ast.Assign(_, value):
                made = names_in(statement, ast.Store)
                self.inputs.update(made if viewed(value) == "args" else ())
                self.homes |= {name: name for name in made}
                self.latest |= dict.fromkeys(made, len(self.launches) - 1)
        for name in names_in(statement, ast.Del):
            self.homes.pop(name, None)

    def finished_by(self, inputs_too: bool) -> dict[int, dict[int, str]]:
        """By launch, the positions of the outputs that no later one touches, with their variables. A forward pass
        returns inputs as they are, and a backward pass writes over them."""
        finished: dict[int, dict[int, str]] = {}
        for position, home in enumerate(self.outputs):
            index = self.latest.get(home or "", -1)
            name = (
                self.launches[index].alive.get(home or "")
                if index >= 0 and (inputs_too or home not in self.inputs)
                else None
            )
            if name is not None and name not in finished.setdefault(index, {}).values():
                finished[index][position] = name
        return finished


def spare_reads(statement: ast.stmt, readers: dict[str, tuple[bool, ...]]) -> None:
    call = statement.value if isinstance(statement, ast.Expr) else None
    if isinstance(call, ast.Call) and (reads := readers.get(ast.unparse(call.func))):
        method = ast.Attribute(ast.Name(PASS, ast.Load()), "arguments", ast.Load())
        call.args = [ast.Starred(ast.Call(method, [ast.Constant(reads), *call.args], []), ast.Load())]  # type: ignore[arg-type]


def parsed(text: str, beside: ast.stmt) -> ast.stmt:
    """It has that one's line, so that tracebacks still match the file."""
    (statement,) = ast.parse(text).body
    for node in ast.walk(statement):
        ast.copy_location(node, beside)
    return statement


def insert(body: list[ast.stmt], before: dict[int, ast.stmt], after: dict[int, ast.stmt]) -> None:
    for statement in body:
        if isinstance(statement, ast.With):
            insert(statement.body, before, after)
    body[:] = [one for old in body for one in (before.get(id(old)), old, after.get(id(old))) if one is not None]


def rewrite(loaded: dict[str, Any]) -> Wrapper | None:
    """Takes a generated module's variables. None for one that is no wrapper."""
    source = Path(path := loaded["__file__"]).read_text()
    kind = re.match(r"\s*# AOT ID: \['\w+?_(forward|backward|inference)'", source)
    module = ast.parse(source) if kind else ast.Module([], [])
    scopes = [module.body, *(node.body for node in module.body if isinstance(node, ast.ClassDef))]
    function = next((f for body in scopes for f in body if isinstance(f, ast.FunctionDef) and f.name == "call"), None)
    if kind is None or function is None:
        return None
    flow, readers = Flow(function), readers_in(module, loaded)
    finished, before, after = flow.finished_by(kind[1] == "backward"), {}, {}
    for index, launch in enumerate(flow.launches):
        outputs = ", ".join(f"{position}: {name}" for position, name in finished.get(index, {}).items())
        before[id(launch.statement)] = parsed(f"{PASS}.before({index}, {', '.join(launch.reads)})", launch.statement)
        after[id(launch.last)] = parsed(f"{PASS}.after({index}, {{{outputs}}})", launch.last)
        spare_reads(launch.statement, readers)
    for end in (statement for statement in flattened(function.body) if isinstance(statement, ast.Return)):
        before[id(end)] = parsed(f"{PASS}.end()", end)
    insert(function.body, before, after)
    function.body.insert(0, parsed(f"{PASS} = {GRAPH}()", function.body[0]))
    compiled = compile(ast.fix_missing_locations(ast.Module([function], [])), path, "exec", dont_inherit=True)
    return Wrapper(next(code for code in compiled.co_consts if isinstance(code, CodeType)), kind[1], flow.are_given)
