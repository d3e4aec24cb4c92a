"""Makes the criteria of a verdict from the user's options."""

import math
from collections.abc import Iterable

from cacheoracle.compare.comparison import Tolerance
from cacheoracle.errors import CacheOracleError
from cacheoracle.judge.result import MAX_HIDDEN, Criteria
from cacheoracle.tensors.dump import Dump
from cacheoracle.tensors.names import GROUPS


def make_criteria(
    *,
    complete: bool = False,
    atol: float | None = None,
    rtol: float | None = None,
    tolerance: str | None = None,
    native_policy: Iterable[str] = (),
    floor: Dump | None = None,
    max_hidden: float | None = None,
) -> Criteria:
    for name, bound in (("atol", atol), ("rtol", rtol)):
        if bound is not None and not (math.isfinite(bound) and bound >= 0):
            raise CacheOracleError(f"{name} is {bound}. Give a finite number that is not negative.")
    if tolerance not in (None, "noise"):
        raise CacheOracleError(f"The tolerance {tolerance!r} is unknown. Use 'noise', or atol and rtol for a number.")
    if max_hidden is not None and tolerance is None:
        raise CacheOracleError("--max-hidden limits what a pass as noise may hide. Add --tolerance noise, or drop it.")
    if max_hidden is not None and not 0 < max_hidden <= 1:
        raise CacheOracleError(f"--max-hidden is {max_hidden}. Give a share above 0 and up to 1, such as 0.3 for 30%.")
    numeric = None if atol is None and rtol is None else Tolerance(atol or 0.0, rtol or 0.0)
    return Criteria(
        complete, numeric, tolerance == "noise", _deep_groups(native_policy), floor, max_hidden=max_hidden or MAX_HIDDEN
    )


def _deep_groups(declarations: Iterable[str]) -> frozenset[str]:
    deep: set[str] = set()
    for declaration in declarations:
        group, _, policy = declaration.rpartition("=")
        if group not in (*GROUPS, "") or policy not in ("raw", "lazy", "deep"):
            raise CacheOracleError(
                f"{declaration!r} is no native policy. Write GROUP=deep, with one of the groups {', '.join(GROUPS)}."
            )
        if policy == "deep":
            deep |= {group} if group else set(GROUPS)
    return frozenset(deep)
