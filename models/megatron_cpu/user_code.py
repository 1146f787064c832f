"""Rewrites the user's script, and the modules beside it, so that their CUDA means the CPU.

In the user's code "cuda" may be anything: a flag, a key, a method of their own. So no string and
no name is changed. The places that could reach CUDA ask redirect.py at run time instead:

    x.cuda                      ->  redirect.cuda_of(x)
    f(a, k=b)                   ->  redirect.bind(f, a, k=b)()
    from torch import cuda      ->  from torch import cuda_on_cpu as cuda
"""

import ast
from pathlib import Path
from types import CodeType

from tp_layers.kernels.import_hooks import rewrite_imports
from tp_layers.models.megatron_cpu import redirect

_STAND_INS = {
    f"torch.cuda{suffix}": f"torch.cuda_on_cpu{suffix}" for suffix in ("", ".nvtx", ".random")
}
_NOT_THE_USERS = ("megatron", "tp_layers", "torch")


def rewrite_modules_in(folder: Path) -> None:
    """The modules and packages that are imported from `folder`, but not a virtualenv within it."""

    def wanted(name: str, file: str) -> bool:
        top, path = name.partition(".")[0], Path(file)
        inside = path == folder / f"{top}.py" or path.is_relative_to(folder / top)
        return inside and top not in _NOT_THE_USERS

    rewrite_imports(wanted, lambda _, file: compile_for_cpu(Path(file)))


def compile_for_cpu(file: Path) -> CodeType:
    tree = _Rewriter().visit(ast.parse(file.read_bytes(), file))
    # The docstring and the __future__ imports must stay first.
    first = int(ast.get_docstring(tree) is not None)
    first += sum(isinstance(n, ast.ImportFrom) and n.module == "__future__" for n in tree.body)
    tree.body.insert(first, ast.Import([ast.alias(redirect.__name__, redirect.GLOBAL_NAME)]))
    return compile(ast.fix_missing_locations(tree), file, "exec", dont_inherit=True)


def _redirected(function: str, at: ast.expr, *args: ast.expr) -> ast.Call:
    callee = ast.Attribute(ast.Name(redirect.GLOBAL_NAME, ast.Load()), function, ast.Load())
    return ast.copy_location(ast.Call(callee, list(args), []), at)


class _Rewriter(ast.NodeTransformer):
    def generic_visit(self, node: ast.AST) -> ast.AST:
        """Skips patterns, which may hold no call, and annotations, which may be kept as text."""
        fields = [f for f in ("pattern", "annotation", "returns") if getattr(node, f, None)]
        skipped = {field: vars(node).pop(field) for field in fields}
        vars(super().generic_visit(node)).update(skipped)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        self.generic_visit(node)
        if node.attr == "cuda" and isinstance(node.ctx, ast.Load):
            return _redirected("cuda_of", node, node.value)
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        if not node.args and not node.keywords:
            return node
        if isinstance(node.func, ast.Attribute) and node.func.attr == "to":
            bound = _redirected("bind_to", node, node.func.value, *node.args)
        else:
            bound = _redirected("bind", node, node.func, *node.args)
        bound.keywords = node.keywords
        return ast.copy_location(ast.Call(bound, [], []), node)

    def visit_Import(self, node: ast.Import) -> ast.stmt:
        for alias in node.names:
            if alias.asname:  # a plain `import torch.cuda` binds only `torch`
                alias.name = _STAND_INS.get(alias.name, alias.name)
        return node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.stmt:
        if node.level == 0 and node.module in _STAND_INS:
            node.module = _STAND_INS[node.module]
        elif node.level == 0 and node.module == "torch":
            for alias in node.names:
                if alias.name == "cuda":
                    alias.name, alias.asname = "cuda_on_cpu", alias.asname or "cuda"
        return node
