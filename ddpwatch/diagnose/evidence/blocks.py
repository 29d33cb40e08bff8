"""The loops and conditions around a line, read from its function's source."""

import ast
import warnings
from collections.abc import Iterator

from ddpwatch import masking, text
from ddpwatch.model import Block

ENDLESS = "True"
_LEAVES = (ast.Return, ast.Continue, ast.Break)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def parse(source: str) -> ast.Module:
    """Raises SyntaxError, ValueError or RecursionError."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(source)


def _holds(node: ast.AST, line: int) -> bool:
    return getattr(node, "lineno", 0) <= line <= (getattr(node, "end_lineno", None) or 0)


def _condition(node: ast.If, *, taken: bool) -> Block:
    return Block(
        node.lineno, False, text.shorten(masking.redact(ast.unparse(node.test)), 120), taken
    )


def _children(node: ast.AST) -> Iterator[tuple[str, list[ast.AST]]]:
    for name, value in ast.iter_fields(node):
        if isinstance(value, list):
            yield name, [item for item in value if isinstance(item, ast.AST)]


def around(tree: ast.Module, line: int) -> tuple[Block, ...]:
    """Lists the blocks around a line, outermost first.

    An earlier `if` that leaves the block counts too, as not taken.
    """
    blocks: list[Block] = []
    node: ast.AST = tree
    while True:
        if isinstance(node, ast.Match):  # its cases have no line numbers of their own
            node = next((c for c in node.cases if any(_holds(s, line) for s in c.body)), node)
        inside = (
            (name, body, c) for name, body in _children(node) for c in body if _holds(c, line)
        )
        name, body, child = next(inside, ("", [], None))
        if child is None or not isinstance(child, (ast.stmt, ast.ExceptHandler)):
            return tuple(blocks)
        if isinstance(node, _SCOPES):
            blocks.clear()
        elif isinstance(node, ast.If):
            blocks.append(_condition(node, taken=name == "body"))
        elif isinstance(node, (ast.For, ast.AsyncFor, ast.While)) and name == "body":
            test = getattr(node, "test", None)
            is_endless = isinstance(test, ast.Constant) and bool(test.value)
            blocks.append(Block(node.lineno, True, ENDLESS if is_endless else ""))
        blocks += [
            _condition(earlier, taken=False)
            for earlier in body[: body.index(child)]
            if isinstance(earlier, ast.If) and isinstance(earlier.body[-1], _LEAVES)
        ]
        node = child
