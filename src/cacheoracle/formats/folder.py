"""Gathers the files that another program wrote into one Dump. Each tensor keeps the name that it has in its file."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from cacheoracle.errors import CacheOracleError
from cacheoracle.formats import sidecars
from cacheoracle.formats.dump.files import find_manifest
from cacheoracle.formats.dump.manifest import MANIFEST
from cacheoracle.formats.limits import check_count
from cacheoracle.formats.readers import HEADERLESS, FileOptions, format_of, is_ignored, is_litter, stem_of
from cacheoracle.formats.unread import is_text, refuse_data
from cacheoracle.pin.plan import read_plan
from cacheoracle.pin.tokens import read_tokens
from cacheoracle.progress import progress
from cacheoracle.tensors.dump import Dump, State
from cacheoracle.tensors.names import STAGES, split_stage
from cacheoracle.text import some


def read_file(path: Path, stem: str, options: FileOptions) -> Dump:
    """Read a file that was given on its own. `stem` is the name that it goes by."""
    gathered = _Gathered(path, options)
    gathered.add(path, path.name, stem, has_tensor_name=not is_text(path))
    dump = gathered.finish()
    if len(dump.tensors) == 1:
        dump.tensors = [dump.tensors[0].with_hints(lone=True)]
    return dump


def read_folder(folder: Path, options: FileOptions, is_tensor_name: Callable[[str], bool]) -> Dump:
    """A file whose extension and first bytes say nothing is read only if `is_tensor_name` accepts its name."""
    gathered, files = _Gathered(folder, options), list(_walk(folder, options.ignore))
    with progress("Reading", len(files)) as advance:
        for file, relative in files:
            advance(1)
            stem, name = stem_of(relative), file.name.lower()
            if name == MANIFEST and "/" in relative and not file.is_symlink() and find_manifest(file):
                raise CacheOracleError(
                    f"{folder} holds the cacheoracle dump {file.parent}. "
                    "Give that folder, or leave it out with --ignore."
                )
            if is_ignored(options.ignore, stem):
                continue
            if is_text(file) and name not in sidecars.SIDECARS:
                refuse_data(file, is_tensor_name(relative.removesuffix(file.suffix)))
            elif file.is_symlink() and not Path(os.path.realpath(file)).is_relative_to(os.path.realpath(folder)):
                raise CacheOracleError(
                    f"{file} is a link that points outside {folder}, and is not followed. "
                    "Copy what it points to into the folder, or leave it out with --ignore."
                )
            elif not file.is_dir():  # a linked folder is read under its own name
                gathered.add(file, relative, stem, is_tensor_name(stem))
    return gathered.finish()


def _walk(folder: Path, ignore: Sequence[str]) -> Iterator[tuple[Path, str]]:
    """Yield each entry that is no folder, with its path from `folder`. Links to folders are listed, not entered."""
    pending, count = [""], 0
    while pending:
        prefix = pending.pop()
        with os.scandir(folder / prefix) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        check_count(count := count + len(entries), folder)
        for entry in entries:
            relative = prefix + entry.name
            if is_litter(entry.name) or is_ignored(ignore, entry.name, relative, entry.path):
                continue
            if entry.is_dir(follow_symlinks=False):
                pending.append(f"{relative}/")
            else:
                yield Path(entry.path), relative


class _Gathered:
    def __init__(self, root: Path, options: FileOptions) -> None:
        self.root, self.options = root, options
        self.dump = Dump(str(root), [])
        self.unread: list[str] = []
        self.first_of_run: Path | None = None
        self.prompts: dict[tuple[int, ...], Path] = {}  # as each tokens.json and plan.json gives it

    def add(self, file: Path, relative: str, stem: str, has_tensor_name: bool) -> None:
        if not file.is_file():
            raise CacheOracleError(f"{file} is no regular file. Write it to disk, or leave it out with --ignore.")
        if file.name.lower() in sidecars.SIDECARS:
            self._add_sidecar(file, relative.rpartition("/")[0])
        elif reader := format_of(file) or (HEADERLESS if has_tensor_name else None):
            self._add_contents(reader.read(file, self.options), file, stem)
        else:
            refuse_data(file, has_tensor_name=False)
            self.unread.append(relative)

    def _add_sidecar(self, file: Path, folder: str) -> None:
        stage, rest = split_stage(folder)
        name = file.name.lower()
        if name == "config.json":
            self.dump.config = self.dump.config or (None if rest.strip() else sidecars.read_config(file))
        elif rest.strip() or (name == "tokens.json" and stage not in (None, STAGES[0])):
            raise CacheOracleError(
                f"{file} lies in a subfolder, where it would go unread. If it describes the whole dump, move it to "
                f"{self.root}. Otherwise leave it out with --ignore."
            )
        elif name == "state.json":
            for owner, entries in sidecars.read_state(file, stage).items():
                self._add_state(owner, entries, file)
        elif name == "plan.json":
            self._add_plan(file)
        else:
            self._add_prompt(read_tokens(file, self.options.sequence), file)

    def _add_plan(self, file: Path) -> None:
        try:
            plan = read_plan(file)
        except CacheOracleError as error:
            raise CacheOracleError(f"{error} If the engine did not follow it, leave it out with --ignore.") from None
        if self.dump.plan not in (None, plan.to_json()):
            raise CacheOracleError(f"{file} differs from another plan in {self.root}. Leave one out with --ignore.")
        self.dump.plan = plan.to_json()
        self._add_prompt(plan.tokens, file)

    def _add_prompt(self, tokens: tuple[int, ...], file: Path) -> None:
        self.prompts.setdefault(tokens, file)
        if len(self.prompts) > 1:
            raise CacheOracleError(
                f"{' and '.join(map(str, self.prompts.values()))} give different prompts, so the folder is a "
                "patchwork of several runs. Leave one out with --ignore, or dump again."
            )
        self._add_tokens(list(tokens), file)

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
        real = os.path.realpath(file)
        kept = (tensor for tensor in contents.tensors if not is_ignored(self.options.ignore, tensor.name or stem))
        dump.tensors += [tensor.with_hints(file_stem=stem, stored_at=(real, tensor.name)) for tensor in kept]
        check_count(len(dump.tensors), self.root)

    def finish(self) -> Dump:
        unread = some(self.unread)
        if not self.dump.tensors and not self.options.may_be_empty:
            raise CacheOracleError(
                f"{self.root} holds no tensors{' that --ignore leaves' if self.options.ignore else ''}"
                + (f" (not read: {unread})" if unread else "")
                + ". Check that the engine wrote its dump there, as safetensors, npy, npz, a torch.save file, "
                "a llama.cpp state file, or bare elements in a file such as key0.f32."
            )
        if unread:
            self.dump.notes.append(f"Not read in {self.root}, as no known kind of tensor file: {unread}.")
        return self.dump
