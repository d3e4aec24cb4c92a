from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from cacheoracle.cli.options import PATH
from cacheoracle.cli.options.dump import export_option, finish
from cacheoracle.cli.options.model import dump_option, layer_option, model_options
from cacheoracle.cli.output import json_option
from cacheoracle.errors import CacheOracleError
from cacheoracle.pin.plan import Plan, Walk, read_plan
from cacheoracle.pin.settings import Settings
from cacheoracle.pin.tokens import parse_tokens
from cacheoracle.report.stages import render_stages
from cacheoracle.tensors.names import STAGES

_IN_A_PLAN = ("prompt", "tokens", "chat_template", "template_args", "prefill_step")


@click.command()
@model_options
@click.option("--plan", "plan_path", type=PATH, help="Feed the tokens of this plan.json.")
@click.option("--drafts", type=int, help=f"Tokens in the verify forward. Default: {Walk.drafts}.")
@click.option("--accepted", type=int, help="How many of them are kept. Default: half.")
@click.option("--decode", type=int, help=f"Tokens decoded in each later stage. Default: {Walk.decode}.")
@click.option("--turn", help="The text of the further turn.")
@click.option("--turn-tokens", metavar="1,2,3|FILE", help="The further turn as token ids.")
@click.option("--until", type=click.Choice(STAGES), help="Stop after this stage.")
@layer_option
@dump_option()
@export_option
@json_option
def command(
    settings: Settings,
    plan_path: Path | None,
    layers: frozenset[int],
    dump_path: Path | None,
    exports: tuple[str, ...],
    as_json: bool,
    **walk: Any,
) -> int:
    """Run the reference past the prefill, and hash or dump its cache at every stage.

    The stages: cold-prefill; verify (drafts in one forward, then rollback); cold (decode); warm (restore a snapshot,
    prefill a further turn, decode); reopen (save, load in a new process, decode).
    """
    asked = {key: value for key, value in walk.items() if value is not None}
    path = _given_plan(plan_path, asked) if plan_path else _walk(asked)
    if isinstance(path, Plan):
        settings = replace(settings, prompt=None, tokens=path.tokens, chat_template=None, template_args={})
        settings = replace(settings, prefill_step=None)

    from cacheoracle.reference.stages import run

    return finish(lambda: run(settings, path, layers), dump_path, exports, as_json, render_stages)


def _walk(asked: dict[str, Any]) -> Walk:
    if "turn_tokens" in asked:
        if "turn" in asked:
            raise CacheOracleError("--turn and --turn-tokens are both given. Keep one.")
        asked["turn"] = parse_tokens(asked.pop("turn_tokens"))
    return Walk(**({"accepted": asked.get("drafts", Walk.drafts) // 2} | asked))


def _given_plan(path: Path, asked: dict[str, Any]) -> Plan:
    context = click.get_current_context()
    options = {option.name: option.opts[0] for option in context.command.params}
    clashing = [name for name in (*_IN_A_PLAN, *asked) if name != "until" and context.params[name] not in (None, ())]
    if clashing:
        raise CacheOracleError(f"{path} already fixes what {options[clashing[0]]} would choose. Give one of the two.")
    plan = read_plan(path)
    return plan.until(asked["until"]) if "until" in asked else plan
