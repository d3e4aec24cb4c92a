import pytest

from cacheoracle import schema
from cacheoracle.errors import CacheOracleError
from cacheoracle.schema import Table


@pytest.mark.parametrize(
    ("rule", "good", "bad"),
    [
        (schema.TEXT, ["a", " two\nlines "], ["", " \n", "a\0", 1]),
        (schema.ANY_TEXT, ["", "a\nb"], [1]),
        (schema.FLAG, [True, False], [0, "true"]),
        (schema.integer(1, 3), [1, 3], [0, 4, True, 1.0, "1"]),
        (schema.number(1), [1, 2.5], [0.5, True, float("nan"), float("inf"), 10**400, "1"]),
        (schema.one_of(1, "a"), [1, "a"], [True, 1.0, "b", [1]]),
        (schema.list_of(schema.integer(), 1), [[0], [1, 2]], [[], [1, -1], 1, "1"]),
    ],
)
def test_rules(rule, good, bad):
    assert [Table({"key": value}, "file").need("key", rule) for value in good] == good
    for value in bad:
        with pytest.raises(CacheOracleError, match=r"^file has key = .*\. Give "):
            Table({"key": value}, "file").get("key", rule)


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda table: table.need("null", schema.FLAG), "file has no null, and needs true or false"),
        (lambda table: table.tables("rows"), "file: rows 2 is 7, not a table"),
        (lambda table: table.table("inner").allow(["name"]), "file: inner has the unknown key 'nmae'. Did you mean"),
    ],
)
def test_a_message_names_the_place_and_the_remedy(read, message):
    table = Table({"null": None, "rows": [{}, 7], "inner": {"nmae": 1}}, "file", "Write it again.")
    with pytest.raises(CacheOracleError, match=f"^{message}.* Write it again.$"):
        read(table)


def test_versions():
    assert (Table({}, "file").version(2, default=1), Table({"version": 2}, "file").version(2)) == (1, 2)
    for entries, message in [({}, "has no version"), ({"version": 3}, "Upgrade"), ({"version": True}, "whole number")]:
        with pytest.raises(CacheOracleError, match=message):
            Table(entries, "file").version(2)
