"""What `prefill` and `run` do with the dump that they make."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import click

from cacheoracle.cli.output import show
from cacheoracle.formats.dump.export import EXPORTS
from cacheoracle.formats.dump.files import check_replaceable, measure, write_dump
from cacheoracle.pin import devices
from cacheoracle.report.listing import dump_document, render_origin, render_tensors, summary
from cacheoracle.tensors.dump import Dump
from cacheoracle.text import counted, safe, wrapped

export_option = click.option(
    "--export",
    "exports",
    multiple=True,
    type=click.Choice(EXPORTS),
    callback=lambda context, option, forms: tuple(dict.fromkeys(forms)),
    help="Also write a plain file for each stored tensor, inside the dump. Implies --dump. Repeatable.",
)


def finish(
    make: Callable[[], Dump],
    path: Path | None,
    exports: tuple[str, ...],
    as_json: bool,
    body: Callable[[Dump], str] = lambda dump: render_tensors(dump, compact=True),
) -> int:
    path = path or (Path("oracle") if exports else None)
    if path:
        check_replaceable(path, "model")  # before the model runs, not after
    dump = replace(write_dump(make(), path, exports=exports), label=str(path)) if path else measure(make())
    extras = {"path": path and str(path), "plan": dump.plan}
    show(as_json, lambda: dump_document(dump) | extras, lambda: _text(dump, body(dump), path, exports))
    return 0


def _text(dump: Dump, body: str, path: Path | None, exports: tuple[str, ...]) -> str:
    facts = dump.provenance
    model = "the built-in seeded model" if facts["model"] == "built-in" else facts["model"]
    device = devices.TITLES[facts["device"]]
    head = wrapped(f"Ran {model} on {device} ({facts['chip']}), with {counted(len(dump.tokens or ()), 'token')}.")
    said = ("model", "device", "chip", "tokenizer", "prompt")
    brief = {key: value[:16] if key == "digest" else value for key, value in facts.items() if key not in said}
    origin = render_origin(replace(dump, provenance=brief, tokens=None))
    if path is None:
        return f"{head}\n{origin}\n\n{body}\n\nHashed {counted(len(dump.tensors), 'tensor')}. --dump writes them."
    plain = "".join(f" Plain files are in {path / form}/." for form in exports)
    return f"{head}\n{origin}\n\n{body}\n\n" + safe(f"Wrote {path}/: {summary(dump)}.{plain}")
