"""Acting on modules as they are imported, without importing them early."""

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType

Filter = Callable[[str, str], bool]  # (module name, file)
Rewrite = Callable[[CodeType, str], CodeType]  # (code, file) -> the code to run in its place

_callbacks: defaultdict[str, list[Callable[[ModuleType], object]]] = defaultdict(list)
_rewriters: list[tuple[Filter, Rewrite]] = []


def after_import(name: str, callback: Callable[[ModuleType], object]) -> None:
    """Calls `callback(module)` right after the module is imported, or now if it already is."""
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        _callbacks[name].append(callback)
        _install()


def rewrite_imports(wanted: Filter, rewrite: Rewrite) -> None:
    """Runs rewritten code for the `wanted` modules. Their files and .pyc files do not change."""
    _rewriters.append((wanted, rewrite))
    _install()


def _install() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        code = self.get_code(self.name)
        assert code is not None
        for wanted, rewrite in _rewriters:
            if wanted(self.name, self.path):
                code = rewrite(code, self.path)
        exec(code, vars(module))
        for callback in _callbacks.pop(self.name, []):
            callback(module)


class _Finder:
    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        later = sys.meta_path[sys.meta_path.index(cls) + 1 :]
        specs = (
            finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec")
        )
        spec = next(filter(None, specs), None)
        if spec is None or type(spec.loader) is not SourceFileLoader or spec.origin is None:
            return spec
        if name in _callbacks or any(wanted(name, spec.origin) for wanted, _ in _rewriters):
            spec.loader = _Loader(name, spec.origin)
        return spec
