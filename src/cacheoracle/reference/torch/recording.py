"""Record the modules of a user's own PyTorch model, while the user runs it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cacheoracle.errors import CacheOracleError
from cacheoracle.reference.torch.arrays import to_bits
from cacheoracle.reference.torch.backend import BACKEND
from cacheoracle.reference.torch.modules import decoder_of, layers_of
from cacheoracle.tensors.dump import Tensor


@contextmanager
def recording(model: Any) -> Iterator[list[Tensor]]:
    """Yield a list that holds the probes once the block has ended, and then the last row of `hidden` and `logits`.

    A model with no list of layers is recorded child by child, under the children's own names.
    """
    layers = {f"layers.{at}": layer for at, layer in enumerate(layers_of(model))} or dict(model.named_children())
    outputs: dict[str, Tensor] = {}

    def keep_outputs(module: Any, arguments: Any, output: Any) -> None:
        for name, field in (("hidden", "last_hidden_state"), ("logits", "logits")):
            if (rows := getattr(output, field, None)) is not None and rows.ndim == 3:
                outputs[name] = Tensor.of(name, *to_bits(rows[:, -1:]))

    tensors: list[Tensor] = []
    with (
        decoder_of(model).register_forward_hook(keep_outputs),
        model.register_forward_hook(keep_outputs),
        BACKEND.probing(layers, keep=lambda layer: True) as probes,
    ):
        yield tensors
    if not probes.count:
        raise CacheOracleError(f"No module of the {type(model).__name__} ran. Call the model inside the `with` block.")
    tensors += [*(tensor for tensor, _ in probes.take()), *outputs.values()]
