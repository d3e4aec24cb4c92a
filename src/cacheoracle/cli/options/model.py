"""The options of the commands that run a model, laid over the pin."""

import functools
import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from cacheoracle.errors import CacheOracleError
from cacheoracle.pin.file import find_pin
from cacheoracle.pin.overlay import overlay
from cacheoracle.pin.settings import BUILT_IN, Settings
from cacheoracle.pin.tokens import parse_layers

Command = Callable[..., Any]
_POLICY = "POLICY|GROUP=POLICY"
_IDENTITY = ("model", "revision", "adapter", "runtime", "device")  # what an option cannot change under a pin

_OPTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "model": ("--model", {"help": "A hub id or a folder. Default: the pin's, else a built-in seeded model."}),
    "revision": ("--revision", {"help": "The hub model's branch, tag or commit."}),
    "adapter": ("--adapter", {"metavar": "DIR", "help": "A folder of LoRA adapters to apply."}),
    "runtime": ("--runtime", {"help": "mlx-lm (the default), mtplx, or module:factory."}),
    "trust_remote_code": ("--trust-remote-code", {"is_flag": True, "help": "Let the model run code of its own."}),
    "prompt": ("--prompt", {"help": "The text to prefill."}),
    "tokens": ("--tokens", {"metavar": "1,2,3|FILE", "help": "Token ids in place of a prompt. Needs no tokenizer."}),
    "chat_template": ("--chat-template/--no-chat-template", {"help": "Default: used where the model has one."}),
    "template_args": (
        "--template-arg",
        {"multiple": True, "metavar": "NAME=VALUE", "help": "Such as reasoning_effort=high. Repeatable."},
    ),
    "dtype": ("--dtype", {"metavar": "bfloat16|float16|float32", "help": "Cast the weights. Default: as stored."}),
    "device": ("--device", {"metavar": "metal|cpu", "help": "Default: Metal where there is one."}),
    "policy": (
        "--policy",
        {
            "multiple": True,
            "metavar": _POLICY,
            "help": "How the cache is snapshot for the dump: raw (the default), lazy or deep. "
            "Groups: trunk, mtp, attention, recurrent. Repeatable.",
        },
    ),
    "bank_policy": (
        "--bank-policy",
        {"multiple": True, "metavar": _POLICY, "help": "How it is snapshot to be restored. Default: lazy."},
    ),
    "restore": ("--restore", {"metavar": "share|clone", "help": "Restore by a view (the default) or by x + zeros."}),
    "prefill_step": ("--prefill-step", {"type": int, "help": "Tokens in each forward. Default: one forward."}),
    "kv_bits": ("--kv-bits", {"type": int, "help": "Quantize the cache to this many bits."}),
    "kv_group_size": ("--kv-group-size", {"type": int, "help": "Elements that share a scale. Default: 64."}),
    "max_kv_size": ("--max-kv-size", {"type": int, "help": "Keep this many rows in a rotating cache."}),
}


def setting_options(*left_out: str) -> Callable[[Command], Command]:
    """Adds the options, and passes those that were given to the command as `given`, a table like the pin's."""
    names = [name for name in _OPTIONS if name not in left_out]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**arguments: Any) -> Any:
            given = {name: value for name in names if (value := arguments.pop(name)) not in (None, ())}
            if "template_args" in given:
                given["template_args"] = assignments(given["template_args"], "--template-arg", _json_or_text)
            return command(given=given, **arguments)

        for name in reversed(names):
            flag, fields = _OPTIONS[name]
            wrapper = click.option(flag, name, default=None, **fields)(wrapper)
        return wrapper

    return decorate


def model_options_without(*left_out: str) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(given: dict[str, Any], no_pin: bool, **rest: Any) -> Any:
            return command(settings=settings_from(given, no_pin), **rest)

        no_pin = click.option("--no-pin", is_flag=True, help="Ignore cacheoracle.toml.")
        return setting_options(*left_out)(no_pin(wrapper))

    return decorate


model_options = model_options_without()
model_options.__doc__ = "Adds the options, and passes them to the command as `settings`, laid over the pin."

layer_option = click.option(
    "--layer",
    "layers",
    multiple=True,
    metavar="N|N-M",
    callback=lambda context, option, specs: parse_layers(specs),
    help="Store the bytes of these layers only. All are hashed. Repeatable.",
)


def dump_option(default: str = "oracle") -> Callable[[Command], Command]:
    return click.option(
        "--dump",
        "dump_path",
        is_flag=False,
        flag_value=default,
        type=click.Path(path_type=Path),
        metavar="[DIR]",
        help=f"Write the dump to this folder. Default: {default}/.",
    )


def settings_from(given: dict[str, Any], no_pin: bool = False) -> Settings:
    pin = None if no_pin else find_pin()
    base = pin.settings if pin else Settings()
    if "template_args" in given:
        given = given | {"template_args": {**base.template_args, **given["template_args"]}}
    settings = overlay(base, given, "The options")
    if pin:
        from cacheoracle.pin.facts import refuse_drift

        written = pin.tables.get("reference", {})
        changed = [key for key in given if getattr(settings, key) != getattr(base, key)]
        if "model" in changed and "digest" in base.pinned:  # a copy of the pinned model elsewhere is the pinned model
            changed.remove("model")
            settings = replace(settings, pinned=base.pinned, dtype=settings.dtype or base.dtype)
            settings = replace(settings, adapter=settings.adapter or base.adapter)
        conflicts = [key for key in changed if key in _IDENTITY and key in written]
        refuse_drift(base, [(key, _named(base, key), _named(settings, key)) for key in conflicts])
        spelled = {"tokens": "prompt", "prompt": "tokens"}
        departures = [key if key in written else spelled.get(key) for key in changed]
        settings = replace(settings, departures=tuple(key for key in departures if key and key in written))
    if settings.switches:
        from cacheoracle.pin.environment import apply_switches

        apply_switches(settings.switches)  # MLX reads some of them once, as it is imported
    return settings


def assignments(texts: tuple[str, ...], option: str, convert: Callable[[str], Any] = str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for text in texts:
        name, equals, value = text.partition("=")
        if not (name and equals) or name in found:
            raise CacheOracleError(f"{option} {text}: give NAME=VALUE, and each name once.")
        found[name] = convert(value)
    return found


def _named(settings: Settings, key: str) -> str | None:
    return getattr(settings, key) or (BUILT_IN if key == "model" else None)


def _json_or_text(text: str) -> Any:
    try:
        # To a template, the text "False" is true.
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text
