"""Which snapshot policy applies to which group of cache arrays."""

from collections.abc import Iterable
from dataclasses import dataclass

from cacheoracle.errors import CacheOracleError
from cacheoracle.tensors.names import GROUPS

POLICIES = ("raw", "lazy", "deep")
_PRECEDENCE = ("mtp", "attention", "recurrent", "trunk")  # an array is in two groups; the narrower one decides


@dataclass(frozen=True)
class Policies:
    default: str = "raw"
    groups: tuple[tuple[str, str], ...] = ()

    @classmethod
    def parse(cls, specs: Iterable[str], base: "Policies | None" = None) -> "Policies":
        """Parse `POLICY` and `GROUP=POLICY`. Without a bare policy, the groups that are not named keep `base`'s."""
        chosen: dict[str, str] = {}
        for spec in (part for text in specs for part in text.split(",")):
            group, equals, policy = (word.strip() for word in spec.rpartition("="))
            if policy not in POLICIES:
                raise CacheOracleError(f"{spec!r} is not a policy. Use raw, lazy or deep, or GROUP=POLICY.")
            if equals and group not in GROUPS:
                raise CacheOracleError(f"{group!r} in {spec!r} is not a group. Use one of: {', '.join(GROUPS)}.")
            if chosen.setdefault(group, policy) != policy:
                raise CacheOracleError(
                    f"The policy of {group or 'all groups'} is given as both {chosen[group]} and {policy}. Keep one."
                )
        base = cls(chosen.pop("")) if "" in chosen else base or cls()
        return cls(base.default, tuple(sorted((dict(base.groups) | chosen).items())))

    def of(self, groups: Iterable[str]) -> str:
        """Return the policy of an array in these groups. Outputs are in none, and no snapshot ever holds them."""
        member, named = set(groups), dict(self.groups)
        if not member:
            return "raw"
        return next((named[group] for group in _PRECEDENCE if group in member and group in named), self.default)

    def uses(self, policy: str) -> bool:
        return policy == self.default or policy in dict(self.groups).values()

    @property
    def specs(self) -> list[str]:
        return [self.default, *(f"{group}={policy}" for group, policy in self.groups)]

    def __str__(self) -> str:
        return ", ".join(self.specs)


RAW, LAZY = Policies("raw"), Policies("lazy")
