import mlx.core as mx


def altered(ran):
    return {
        check["name"]: {name: each["total"] for name, each in check["altered"].items()} for check in ran.json["checks"]
    }


def test_on_the_cpu_only_arithmetic_alters_patterns(cli):
    ran = cli("doctor", "--device", "cpu", "--json")
    assert (ran.status, ran.json["device"]) == (0, "cpu")
    assert ran.json["patterns"] == {"bfloat16": 65536, "float16": 65536, "float32": 4096}
    found = altered(ran)
    arithmetic = {"deep snapshot", "cloning restore", "astype(float32) and back"}
    assert {name for name, counts in found.items() if any(counts.values())} <= arithmetic
    with mx.stream(mx.cpu):
        patterns = mx.arange(1 << 16).astype(mx.uint16)
        for name in ("bfloat16", "float16"):
            numbers = patterns.view(getattr(mx, name))
            changed = ((numbers + mx.zeros_like(numbers)).view(mx.uint16) != patterns).sum().item()
            assert found["deep snapshot"][name] == changed > 0


def test_a_lazy_snapshot_that_alters_bits_fails(cli, monkeypatch):
    monkeypatch.setattr("cacheoracle.reference.mlx.snapshot_check.snapshot_array", lambda array, policy: array + 0)
    ran = cli("doctor")
    assert (ran.status, ran.out.split()[0]) == (1, "FAILED")
    assert "lazy snapshot" in " ".join(ran.out.rpartition("\n\n")[2].split())


def test_an_export_that_alters_bits_fails(cli, monkeypatch):
    from cacheoracle.formats.dump import export

    widen = export.widen
    monkeypatch.setattr(export, "widen", lambda bits, dtype, target: widen(bits, dtype, target) | 1)
    ran = cli("doctor", "--json")
    assert (ran.status, altered(ran)["--export f32"]["bfloat16"]) == (1, 65536)


def test_markdown_names_the_machine_and_has_whole_tables(cli):
    ran = cli("doctor", "--markdown")
    verdict, *tables = ran.out.strip().split("\n\n")
    assert (ran.status, verdict[:10], len(tables)) == (0, "**PASSED**", 3)
    assert f"mlx {mx.__version__}" in tables[0] and "| system |" in tables[0]
    assert all(len({line.count("|") for line in table.splitlines()}) == 1 for table in tables)
    assert cli("doctor", "--markdown", "--json").json["markdown"] == ran.out.strip()
