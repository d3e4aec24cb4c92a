"""Find the functions of its source that each module of a model runs, and the values of their expressions."""

import ast
import copy
import sys
import textwrap
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple

from cacheoracle.reference.backend import is_array
from cacheoracle.reference.calls import is_float
from cacheoracle.reference.editing.editor import Editor
from cacheoracle.reference.editing.forward import EditedRun
from cacheoracle.reference.editing.operations import ModuleCall, Site
from cacheoracle.reference.editing.run import Run
from cacheoracle.reference.editing.source import FunctionKey, SourceFile, Span
from cacheoracle.reference.session import Output

_NOTE = "__note__"
_INDENT = 4 * " "  # as `ast.unparse` writes it
_FRAMEWORKS = ("mlx", "torch", "cacheoracle")
_PLUMBING = ("cache.py", "pipeline.py")  # `diff` judges how a cache is kept
_NOTED = ast.Name, ast.Attribute, ast.Call, ast.BinOp, ast.UnaryOp, ast.Constant, ast.Compare, ast.Subscript, ast.IfExp
_NOT_COMPUTED = ast.JoinedStr, ast.Assert, ast.Raise, ast.arguments, ast.Match


class Evaluated(NamedTuple):
    """What an expression gave when it first ran."""

    kind: Literal["floats", "integers", "mask", "float", "int", "bool", "other"]
    shape: tuple[int, ...] = ()
    number: float = 0

    @property
    def is_array(self) -> bool:
        return self.kind in ("floats", "integers", "mask")

    @classmethod
    def of(cls, value: Any) -> "Evaluated":
        if is_array(value):
            kind: Any = "floats" if is_float(value) else "mask" if "bool" in str(value.dtype) else "integers"
            return cls(kind, tuple(value.shape))
        return cls(type(value).__name__, (), value) if type(value) in (float, int, bool) else cls("other")  # type: ignore[arg-type]


Values = dict[Span, Evaluated]


def callers(editor: Editor, run: Run) -> dict[FunctionKey, list[Site]]:
    """Return each function of the model's files that runs, with the innermost modules that call it."""
    files, source, structure = set(_model_files(editor)), editor.adapter.source, editor.structure
    found: dict[CodeType, dict[Site, None]] = {}

    class Traced(EditedRun):
        def forward(self, ids: Sequence[int], cache: list[Any]) -> Output:
            earlier = sys.gettrace()
            sys.settrace(self._on_call)
            try:
                return super().forward(ids, cache)
            finally:
                sys.settrace(earlier)

        def _on_call(self, frame: FrameType, *_: Any) -> None:
            if frame.f_code.co_filename in files and (site := _running(self)):
                found.setdefault(frame.f_code, {})[site] = None
                if self.depth < 0:
                    structure.before_layers.add(site)

    editor.run(replace(run, changes=[*run.changes, editor.adapter.plain_path]), Traced)
    # A nested function is changed as a part of the one around it.
    outer = {FunctionKey.of(code): list(sites) for code, sites in found.items() if "<" not in code.co_qualname}
    return {key: sites for key, sites in outer.items() if source.definition(key) and source.functions(key)}


def values(
    editor: Editor, run: Run, functions: Collection[FunctionKey], sites: Collection[Site]
) -> dict[FunctionKey, Values]:
    """Return the value of each expression of these functions that runs at these sites."""
    source, keys, forwards = editor.adapter.source, list(functions), list[EditedRun]()
    found: dict[FunctionKey, Values] = {key: {} for key in keys}

    def note(function: int, span: Span, value: Any) -> Any:
        if span not in found[keys[function]] and _running(forwards[-1]) in sites:
            found[keys[function]][span] = Evaluated.of(value)
        return value

    def watched(*arguments: Any) -> EditedRun:
        forwards.append(EditedRun(*arguments))
        return forwards[-1]

    with ExitStack() as stack:
        for number, key in enumerate(keys):
            definition: Any = copy.deepcopy(source.definition(key))
            definition.decorator_list = []
            text = textwrap.indent(ast.unparse(_Noting(source.file(key.file), number).visit(definition)), _INDENT)
            stack.enter_context(source.with_code(key, source.compiled(key, text, 2 * _INDENT), **{_NOTE: note}))
        editor.run(replace(run, changes=[*run.changes, editor.adapter.plain_path]), watched)
    return found


class _Noting(ast.NodeTransformer):
    """Wrap each expression in a call that notes its value."""

    def __init__(self, file: SourceFile, function: int) -> None:
        self._file, self._function = file, function

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, _NOT_COMPUTED):
            return node
        node = self.generic_visit(node)
        if not isinstance(node, _NOTED) or not isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
            return node
        where = [ast.Constant(self._function), ast.Constant(self._file.span(node))]  # type: ignore[arg-type]
        return ast.copy_location(ast.Call(ast.Name(_NOTE, ast.Load()), [*where, node], []), node)


def _running(forward: EditedRun) -> Site | None:
    stack = getattr(forward, "stack", None)
    return Site(forward.layer, stack[-1][0], ModuleCall) if stack else None


def _model_files(editor: Editor) -> Iterator[str]:
    """Yield the files of the modules' classes, and in a library's folder of models those beside them."""
    for name in {type(module).__module__ for module in editor.structure.all_modules}:
        if name.partition(".")[0] not in _FRAMEWORKS and (file := getattr(sys.modules.get(name), "__file__", None)):
            yield file
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if name.startswith("mlx_lm.models.") else None
        if file and Path(file).name not in _PLUMBING:
            yield file
