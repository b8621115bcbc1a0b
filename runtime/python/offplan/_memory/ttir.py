"""Reads, from a Triton kernel's intermediate code, which of its pointers it may write through.

A pointer counts as written unless all that is derived from it ends in loads, which is safe for unknown operations.
"""

from __future__ import annotations

import re
from collections import defaultdict

NAME = re.compile(r"%[\w$.-]+")
OPERATION = re.compile(r'\s*(?:(%[^=]*)= )?"?(\^|\w+\.[\w.]+)(.*)')
POINTER_TYPE = re.compile(r"!tt\.(ptr|tensordesc)")
PARAMETER = re.compile(r"(%[\w$.-]+): !tt\.ptr")

LOADS = frozenset({"tt.load", "tt.descriptor_load"})
# Their result points where their first operand does.
DERIVING_NAMES = (
    "addptr advance bitcast broadcast expand_dims make_tensor_descriptor make_tensor_ptr reshape splat trans"
)
DERIVING = frozenset(f"tt.{name}" for name in DERIVING_NAMES.split())
CONTROL = ("scf.", "cf.", "^")
ARITHMETIC = ("arith.", "math.", "tt.dot")


def written_pointers(code: str) -> list[bool]:
    """For each of the kernel's pointers, in order. All that loops and branches pass on is taken to mix."""
    signature, _, body = code.partition("tt.func public")[2].partition("\n")
    made_from: defaultdict[str, set[str]] = defaultdict(set)
    mixed: set[str] = set()
    written: set[str] = set()
    for found in filter(None, map(OPERATION.match, body.splitlines())):
        operation, rest = found[2], found[3]
        results, operands = NAME.findall(found[1] or ""), NAME.findall(rest)
        if operation in DERIVING:  # Some print their types without the dialect's name.
            made_from[results[0]].add(operands[0])
        elif operation == "arith.select":
            made_from[results[0]].update(operands if POINTER_TYPE.search(rest) else ())
        elif operation.startswith(CONTROL):
            mixed.update(results + operands if POINTER_TYPE.search(rest) else ())
        elif operation not in LOADS and not operation.startswith(ARITHMETIC):
            written.update(operands)
    pending = list(written)
    for name in pending:
        sources = (made_from[name] | mixed if name in mixed else made_from[name]) - written
        written |= sources
        pending += sources
    return [name in written for name in PARAMETER.findall(signature)]
