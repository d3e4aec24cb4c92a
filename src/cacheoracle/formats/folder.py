"""A folder or a file that another program wrote, as one Dump."""

from dataclasses import replace
from pathlib import Path

from cacheoracle.align.names import recognise, split_stage
from cacheoracle.align.options import ReadOptions
from cacheoracle.align.stacks import unstacked
from cacheoracle.errors import CacheOracleError
from cacheoracle.formats import sidecars
from cacheoracle.formats.dump.files import find_manifest
from cacheoracle.formats.dump.manifest import MANIFEST
from cacheoracle.formats.headerless import with_declared_shape
from cacheoracle.formats.limits import check_count
from cacheoracle.formats.readers import HEADERLESS, format_of, is_text, stem_of
from cacheoracle.formats.renaming import Spelled, renamed
from cacheoracle.formats.walking import check_inside, is_ignored, walk
from cacheoracle.progress import progress
from cacheoracle.tensors.dump import Dump, State, Tensor
from cacheoracle.tensors.names import STAGES
from cacheoracle.text import some


def read_foreign(path: Path, options: ReadOptions) -> Dump:
    gathering = _Gathering(path, options)
    files = list(walk(path, options.ignore)) if path.is_dir() else [(path, path.name)]
    with progress("Reading", len(files)) as advance:
        for file, relative in files:
            gathering.add(file, relative)
            advance(1)
    return gathering.finish()


class _Gathering:
    def __init__(self, root: Path, options: ReadOptions) -> None:
        self.root, self.options, self.lone = root, options, not root.is_dir()
        self.dump = Dump(str(root), [])
        self.spelled: list[Spelled] = []
        self.unread: list[str] = []
        self.first_of_run: Path | None = None

    def add(self, file: Path, relative: str) -> None:
        stem, name = stem_of(relative), file.name.lower()
        if self.lone:
            stem = _with_folder(stem, file)
        elif name == MANIFEST and "/" in relative and not file.is_symlink() and find_manifest(file):
            raise CacheOracleError(
                f"{self.root} holds the cacheoracle dump {file.parent}. "
                "Give that folder, or leave it out with --ignore."
            )
        elif is_ignored(self.options.ignore, stem):
            return
        elif is_text(file) and name not in sidecars.SIDECARS:
            self.unread += [relative] * (recognise(relative.removesuffix(file.suffix)) is not None)
            return
        else:
            check_inside(file, self.root)
            if file.is_dir():  # a link to a folder that is read under its own name
                return
        if not file.is_file():
            raise CacheOracleError(f"{file} is no regular file. Write it to disk, or leave it out with --ignore.")
        if name in sidecars.SIDECARS:
            self._add_sidecar(file, relative.rpartition("/")[0])
        elif reader := format_of(file) or (HEADERLESS if self._is_tensor(file, stem) else None):
            self._add_contents(reader.read(file, self.options), file, stem)
        else:
            self.unread.append(relative)

    def _is_tensor(self, file: Path, stem: str) -> bool:
        """For a file whose extension and first bytes say nothing."""
        named = recognise(stem) or any(pattern.read(stem) for pattern in self.options.pattern)
        return not is_text(file) and bool(self.lone or named)

    def _add_sidecar(self, file: Path, folder: str) -> None:
        stage, rest = split_stage(folder)
        name = file.name.lower()
        if rest.strip() or (name == "tokens.json" and stage not in (None, STAGES[0])):
            self.unread.append(f"{folder}/{file.name}")
        elif name == "state.json":
            for owner, entries in sidecars.read_state(file, stage).items():
                self._add_state(owner, entries, file)
        elif name == "config.json":
            self.dump.config = self.dump.config or sidecars.read_config(file)
        else:
            self._add_tokens(sidecars.read_tokens(file), file)

    def _add_tokens(self, tokens: list[int], file: Path) -> None:
        # A llama.cpp file lists what was decoded too, so one list may go on where another ends.
        shorter, longer = sorted((self.dump.tokens or tokens, tokens), key=len)
        if longer[: len(shorter)] != shorter:
            raise CacheOracleError(
                f"{file} has other tokens than another file in {self.root}, so the folder is a patchwork of several "
                "runs. Leave one out with --ignore, or dump again."
            )
        self.dump.tokens = shorter

    def _add_state(self, stage: str | None, entries: State, file: Path) -> None:
        state = self.dump.state.setdefault(stage, {})
        for name, value in entries.items():
            if state.setdefault(name, value) != value:
                raise CacheOracleError(
                    f"{file} gives {name} as {value}, but another file in {self.root} gives {state[name]}. "
                    "Leave one out with --ignore."
                )

    def _add_contents(self, contents: Dump, file: Path, stem: str) -> None:
        dump, stage = self.dump, split_stage(stem)[0]
        if contents.run_id is not None:
            if dump.run_id not in (None, contents.run_id):
                raise CacheOracleError(
                    f"{file} is from run {contents.run_id}, but {self.first_of_run} is from run {dump.run_id}: "
                    "the dump is a patchwork of several runs. Dump it again into an empty folder."
                )
            dump.run_id, self.first_of_run = contents.run_id, self.first_of_run or file
        if contents.tokens is not None and (stage or self.options.stage) in (None, STAGES[0]):
            self._add_tokens(contents.tokens, file)
        if None in contents.state:
            self._add_state(stage, contents.state[None], file)
        dump.kind = contents.kind if contents.kind != "foreign" else dump.kind
        dump.provenance |= contents.provenance
        dump.notes += contents.notes
        kept = (tensor for tensor in contents.tensors if not is_ignored(self.options.ignore, tensor.name or stem))
        self.spelled += [Spelled(tensor, stem) for tensor in kept]
        check_count(len(self.spelled), self.root)

    def finish(self) -> Dump:
        unread = some(self.unread)
        if not self.spelled:
            raise CacheOracleError(
                f"{self.root} holds no tensors{' that --ignore leaves' if self.options.ignore else ''}"
                + (f" (not read: {unread})" if unread else "")
                + ". Check that the engine wrote its dump there, as safetensors, npy, npz, a llama.cpp state file, "
                "or bare elements in a file such as key0.f32."
            )
        tensors, notes = renamed(self.spelled, self.options)
        tensors = unstacked(_shaped(tensors, self.options), self.options, notes)
        if self.lone and len(tensors) == 1:
            tensors = [tensors[0].with_hints(lone=True)]
        notes += [f"Not read in {self.root}, as no known kind of tensor file: {unread}."] * bool(unread)
        return replace(self.dump, tensors=tensors, notes=list(dict.fromkeys(self.dump.notes + notes)))


def _with_folder(stem: str, file: Path) -> str:
    """A file such as `layer3/k.f32`, given on its own, still takes its layer or its stage from its folder."""
    alone, placed = recognise(stem), f"{file.parent.name}/{stem}"
    found = recognise(placed)
    return placed if alone and found and not found.prefix and found != alone else stem


def _shaped(tensors: list[Tensor], options: ReadOptions) -> list[Tensor]:
    """A declared shape is that of the keys and values where there are any, so that logits may lie beside them."""
    if options.shape is None:
        return tensors
    flat = [tensor for tensor in tensors if tensor.hints.shapeless]
    chosen = {tensor for tensor in flat if tensor.role or tensor.hints.stack} or set(flat)
    return [with_declared_shape(tensor, options.shape) if tensor in chosen else tensor for tensor in tensors]
