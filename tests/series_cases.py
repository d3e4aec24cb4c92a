"""Small series of training probes, as folders of npy files, for the tests of sweeps."""

import numpy as np

PROBES = "01.fwd.norm", "02.fwd.pool", "03.agrad.pool", "04.agrad.norm", "05.grad.gain"


def probes(sample):
    """Both sides of one sample, apart by an ulp or so."""
    random = np.random.default_rng(sample)
    oracle = {name: random.standard_normal((8, 128), np.float32) for name in PROBES}
    oracle["03.agrad.pool"][:, 1::2] = 0
    noisy = {name: array * (1 + 1e-7 * random.standard_normal(array.shape)) for name, array in oracle.items()}
    return {name: array.astype(np.float32) for name, array in noisy.items()}, oracle


def tie(native):
    """One gradient goes to the neighbouring position, and what is computed from it moves."""
    column = int(np.abs(native["03.agrad.pool"][2, :-1]).argmax())
    native["03.agrad.pool"][2, column : column + 2] = native["03.agrad.pool"][2, column : column + 2][::-1]
    native["04.agrad.norm"][2, column : column + 2] += [1, -1]


def off_by(error, start):
    """Moves every element of the probes from `start` on."""

    def change(native):
        for name in PROBES[PROBES.index(start) :]:
            native[name] *= (1 + error * np.random.default_rng(1).standard_normal((8, 128))).astype(np.float32)

    return change


def save(folder, arrays):
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)


def write_series(folder, count, changes=None, prefix="batch"):
    """`changes` maps a sample's number to a function that edits its native side. Returns each sample's two sides."""
    samples = [probes(sample) for sample in range(count)]
    for sample, (native, oracle) in enumerate(samples):
        (changes or {}).get(sample, len)(native)
        save(folder / "native" / f"{prefix}-{sample}", native)
        save(folder / "oracle" / f"{prefix}-{sample}", oracle)
    return samples
