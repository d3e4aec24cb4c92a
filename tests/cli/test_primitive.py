from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file


def save(folder, **arrays):
    Path(folder).mkdir()
    for name, array in arrays.items():
        np.save(f"{folder}/{name.replace('_', '.')}.npy", array)
    return folder


def test_power_fails_with_one_finding(cli):
    ran = cli("primitive", "power", "--arg", "0")
    assert ran.status == 1
    assert ran.out.startswith("FAILED  1 finding in mlx.core.power(input.0, 0), over 65,536 bfloat16 inputs")
    assert "0x0000" in ran.out


def test_the_dump_is_a_regression_for_a_native_kernel(cli):
    ran = cli("primitive", "tanh", "--dtype", "float16", "--dump", "--json")
    assert (ran.status, ran.json["passed"], ran.json["findings"]) == (0, True, [])
    output = load_file(next(Path("primitive").glob("*.safetensors")))["output.0"]
    assert cli("diff", save("same", output_0=output), "primitive").status == 0
    assert cli("primitive", "tanh", "--native", "primitive").status == 0
    output[15000] = np.nextafter(output[15000], np.float16(1))
    assert cli("diff", save("other", output_0=output), "primitive", "--json").json["first"]["index"] == [15000]


@pytest.mark.parametrize(("operation", "form"), [(["tanh"], "raw"), (["softmax", "--input", "2,4"], "npy")])
def test_plain_files_read_back_as_a_native_dump(cli, operation, form):
    assert cli("primitive", *operation, "--dtype", "float32", "--export", form).status == 0
    ran = cli("primitive", operation[0], "--native", f"primitive/{form}", "--json")
    assert (ran.status, [each["status"] for each in ran.json["contracts"][:3]]) == (0, ["holds"] * 3)


def layer_norm_kernel(dtype, drop_gain=False):
    rng = np.random.default_rng(0)
    arrays = rng.standard_normal((3, 16)), rng.uniform(0.5, 2, 16), rng.standard_normal(16), rng.normal(size=(3, 16))
    x, gain, bias, incoming = (each.astype(dtype).astype(np.float32) for each in arrays)
    inverse = 1 / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    unit, scaled = (x - x.mean(-1, keepdims=True)) * inverse, incoming * (1 if drop_gain else gain)
    to_x = inverse * (scaled - scaled.mean(-1, keepdims=True) - unit * (scaled * unit).mean(-1, keepdims=True))
    tensors = {"input_0": x, "input_1": gain, "input_2": bias, "output": unit * gain + bias, "incoming": incoming}
    tensors |= {"gradient_0": to_x, "gradient_1": (incoming * unit).sum(0), "after_0": x}
    return {name: array.astype(dtype) for name, array in tensors.items()}


def check_norm(cli, *dumps):
    options = (word for dump in dumps for word in ("--native", dump))
    ran = cli("primitive", "layer_norm", "--arg", "1e-5", "--dtype", "bfloat16", "--json", *options)
    assert ran.status == bool(ran.json["findings"])
    return [(finding["id"], finding["subject"]) for finding in ran.json["findings"]]


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_native_kernel_is_checked_from_its_dump(cli, dtype):
    sound = layer_norm_kernel(dtype)
    assert check_norm(cli, save("sound", **sound), save("again", **sound)) == []
    assert check_norm(cli, save("gain", **layer_norm_kernel(dtype, True))) == [("wrong-gradient", "gradient.0")]
    assert check_norm(cli, save("after", **sound | {"after_0": sound["output"]})) == [("mutated-input", "input.0")]
    save("output", **sound | {"output": -sound["output"]})
    assert check_norm(cli, "output") == [("wrong-output", "output.0")]
    assert check_norm(cli, "sound", "output") == [("not-repeatable", "output.0")]


def test_a_native_softplus_that_overflows(cli):
    x = np.linspace(-20, 200, 221, dtype=np.float32)
    with np.errstate(over="ignore"):
        ran = cli("primitive", "softplus", "--native", save("k", input=x, output=np.log1p(np.exp(x))), "--json")
    assert [(each["id"], each["count"]) for each in ran.json["findings"]] == [("overflow", 112)]
    assert {each["name"]: each["status"] for each in ran.json["contracts"]}["derivative"] == "not checked"


ONES = np.ones(4, np.float32)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"input": ONES}, "no tensor output.0"),
        ({"input": ONES, "output": ONES, "gradeint": ONES}, "gradeint"),
        ({"input": ONES, "output": ONES, "gradient": ONES}, "both `incoming`"),
        ({"input": ONES, "output": ONES[:2]}, "gives [4]"),
        ({"input": ONES * np.nan, "output": ONES}, "can be judged"),
    ],
)
def test_a_native_dump_that_cannot_be_judged(cli, tensors, message):
    ran = cli("primitive", "tanh", "--native", save("kernel", **tensors))
    assert (ran.status, message in ran.err) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tahn"], "Did you mean"),
        (["save", "--arg", "file"], "no operation"),
        (["nowhere:f"], "cannot be imported"),
        (["planted_operations:absent"], "has no function"),
        (["rms_norm"], "--arg"),
        (["tanh", "--input", "4x4"], "SHAPE[:KIND]"),
        (["tanh", "--dtype", "int8"], "bfloat16, float16 or float32"),
        (["tanh", "--step", "0"], "above zero"),
        (["tanh", "--native", "a", "--native", "./a"], "twice"),
    ],
)
def test_bad_input(cli, arguments, message):
    ran = cli("primitive", *arguments)
    assert (ran.status, message in ran.err) == (2, True)


def test_a_function_in_a_file_may_print(cli):
    Path("mine.py").write_text("print('loading')\ndef twice(x):\n    print('running')\n    return 2 * x\n")
    ran = cli("primitive", "mine.py:twice", "--json")
    assert (ran.status, ran.json["operation"]) == (0, "mine.py:twice(input.0)")
