"""The functions of a model's source files, and changes to them that exist only in memory."""

import ast
import gc
import tokenize
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from itertools import accumulate
from types import CodeType, FunctionType
from typing import Any, NamedTuple

Span = tuple[int, int]  # offsets in the file's UTF-8 bytes, in which `ast` counts
Replacement = tuple[Span, str]


class FunctionKey(NamedTuple):
    file: str
    line: int  # of its first decorator
    name: str

    @classmethod
    def of(cls, code: CodeType) -> "FunctionKey":
        return cls(code.co_filename, code.co_firstlineno, code.co_name)


class SourceFile:
    def __init__(self, path: str) -> None:
        with tokenize.open(path) as file:
            self.text = file.read().encode()
        self._starts = [0, *accumulate(len(line) + 1 for line in self.text.split(b"\n"))]

    @cached_property
    def definitions(self) -> dict[tuple[int, str], ast.FunctionDef]:
        found = (node for node in ast.walk(ast.parse(self.text)) if isinstance(node, ast.FunctionDef))
        return {(min([node.lineno, *(each.lineno for each in node.decorator_list)]), node.name): node for node in found}

    def span(self, node: Any) -> Span:
        starts = self._starts
        return starts[node.lineno - 1] + node.col_offset, starts[node.end_lineno - 1] + node.end_col_offset

    def lines(self, node: Any, replacements: Iterable[Replacement] = ()) -> str:
        """Return the whole lines on which a node stands, with those of the replacements that lie in them."""
        first, last = self._starts[node.lineno - 1], self._starts[node.end_lineno] - 1
        pieces, at = [], first
        for (start, end), text in sorted(each for each in replacements if first <= each[0][0] < last):
            if start < at:
                raise ValueError("Two changes of the source overlap.")
            pieces += [self.text[at:start], text.encode()]
            at = end
        return b"".join([*pieces, self.text[at:last]]).decode()


class ModelSource:
    """A changed function keeps its identity and gets other code, so every holder of it calls the change."""

    def __init__(self, names: Mapping[str, Any]) -> None:
        """A change may use `names`, also where its file does not import them."""
        self._names = names
        self._active: dict[FunctionKey, tuple[Replacement, ...]] = {}
        self._functions: dict[FunctionKey, list[FunctionType]] = {}
        self.file = lru_cache(None)(SourceFile)
        self._changed_code = lru_cache(16)(self._compile_changed)

    def definition(self, key: FunctionKey) -> ast.FunctionDef | None:
        try:
            return self.file(key.file).definitions.get(key[1:])
        except (OSError, SyntaxError):  # the model was installed without its source
            return None

    def functions(self, key: FunctionKey) -> list[FunctionType]:
        """A decorator such as `mx.compile` hides its function from every namespace."""
        if not self._functions:
            for each in gc.get_objects():
                if type(each) is FunctionType:
                    self._functions.setdefault(FunctionKey.of(each.__code__), []).append(each)
        return self._functions.get(key, [])

    @contextmanager
    def changed(self, key: FunctionKey, replacements: Sequence[Replacement]) -> Iterator[None]:
        """Make these replacements for a while, beside those that the function already has."""
        before = self._active.get(key, ())
        self._active[key] = tuple(dict.fromkeys((*before, *replacements)))
        try:
            with self.with_code(key, self._changed_code(key, self._active[key])):
                yield
        finally:
            self._active[key] = before

    @contextmanager
    def with_code(self, key: FunctionKey, code: CodeType, **names: Any) -> Iterator[None]:
        functions = self.functions(key)
        old, namespace = functions[0].__code__, functions[0].__globals__
        added = {name: value for name, value in {**self._names, **names}.items() if name not in namespace}
        namespace.update(added)
        try:
            for function in functions:
                function.__code__ = code
            yield
        finally:
            for function in functions:
                function.__code__ = old
            for name in added:
                del namespace[name]

    def compiled(self, key: FunctionKey, text: str, body_indent: str) -> CodeType:
        """The code must have the free variables of the old, such as the `__class__` behind `super()`."""
        free = "".join(f"{name}, " for name in self.functions(key)[0].__code__.co_freevars)
        text += f"\n{body_indent}{free}" if free else ""
        is_nested = text[0].isspace()
        code = compile(f"def outer({free}):\n{text}" if is_nested else text, key.file, "exec")
        for name in ("outer", key.name) if is_nested else (key.name,):
            code = next(each for each in code.co_consts if isinstance(each, CodeType) and each.co_name == name)
        return code.replace(co_firstlineno=key.line)

    def _compile_changed(self, key: FunctionKey, replacements: tuple[Replacement, ...]) -> CodeType:
        file, definition = self.file(key.file), self.definition(key)
        assert definition
        first = definition.body[0]
        return self.compiled(key, file.lines(definition, replacements), file.lines(first)[: first.col_offset])
