"""The order of imports that docs/development.md states."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "src/cacheoracle"
PARTS = "tensors pin formats compare causes judge reference experiments report writers gate api testing cli".split()  # noqa: SIM905


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("part", PARTS)
def test_a_part_imports_only_from_earlier_ones_and_only_the_reference_imports_mlx(part):
    later = PARTS[PARTS.index(part) + 1 :]
    foreign = () if part == "reference" else ("mlx", "mlx_lm", "mtplx")
    files = [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]
    assert files
    assert not [
        f"{path.name}: {'.'.join(name)}"
        for path in files
        for name in imports(path)
        if name[0] in foreign or (name[0] == "cacheoracle" and set(name[1:2]) & set(later))
    ]
