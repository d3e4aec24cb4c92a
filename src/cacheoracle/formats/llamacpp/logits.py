"""Reads what `llama-debug --save-logits` writes: the last row of logits as bare float32, and the ids as bare int32."""

from pathlib import Path

from cacheoracle.errors import CacheOracleError
from cacheoracle.formats.limits import MOST_CELLS
from cacheoracle.formats.readers import FileOptions
from cacheoracle.pin.tokens import checked_tokens
from cacheoracle.tensors.dtypes import FLOAT32, INT32, DType
from cacheoracle.tensors.dump import Dump, Tensor
from cacheoracle.tensors.hints import Hints
from cacheoracle.tensors.sources import InFile, TensorFile


def read_logits(path: Path, options: FileOptions) -> Dump:
    if path.stem.endswith("-tokens"):  # it is read with its logits
        return Dump(str(path), [])
    ids = _flat("tokens", path.with_stem(f"{path.stem}-tokens"), INT32)
    if ids.size > MOST_CELLS:
        raise CacheOracleError(f"{ids.origin} has {ids.size:,} tokens; the limit is {MOST_CELLS:,}.")
    tokens = checked_tokens(ids.bits().view("<i4").tolist(), ids.origin)
    name = "embeddings" if path.stem.endswith("-embeddings") else "logits"
    return Dump(str(path), [_flat(name, path, FLOAT32)], tokens=list(tokens))


def _flat(name: str, path: Path, dtype: DType) -> Tensor:
    file = TensorFile(path)
    count, rest = divmod(file.size, dtype.size)
    if rest or not count:
        raise CacheOracleError(f"{path} has {file.size:,} bytes, so it is probably cut short. Save it again.")
    source = InFile(file, 0, dtype, (count,))
    return Tensor(name, dtype, (count,), source, origin=str(path), hints=Hints(shapeless=True))
