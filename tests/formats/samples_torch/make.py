"""Writes the samples beside it. It needs PyTorch and transformers; the tests that read them need neither."""

from pathlib import Path

import numpy as np
import torch
import transformers

HERE = Path(__file__).parent
torch.manual_seed(0)
sizes = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 4, "num_attention_heads": 2, "num_key_value_heads": 2}
layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}
model = transformers.Gemma3ForCausalLM(transformers.Gemma3TextConfig(vocab_size=16, **sizes, **layers)).bfloat16()
ids, whole, static = torch.arange(1, 7)[None], transformers.DynamicCache(), transformers.StaticCache(model.config, 9)
with torch.no_grad():
    outputs = model(ids, output_hidden_states=True)
    model(ids, past_key_values=static)
    model(ids, past_key_values=whole)
torch.save(outputs, HERE / "outputs.pt")
torch.save(outputs.past_key_values, HERE / "cache-object.pt")
torch.save(static, HERE / "cache-static.pt")
torch.save(tuple((layer.keys, layer.values) for layer in outputs.past_key_values.layers), HERE / "cache-tuple.pt")
expected = {
    f"layers.{n}.{role}": getattr(layer, role) for n, layer in enumerate(whole.layers) for role in ("keys", "values")
}
expected |= {f"layers.{n}.input": outputs.hidden_states[n] for n in range(2)}
expected |= {"hidden": outputs.hidden_states[2][:, -1:], "logits": outputs.logits[:, -1:]}
np.savez(HERE / "model.npz", **{name: tensor.float().numpy() for name, tensor in expected.items()})

base = torch.randn(4, 5, 6)
kinds = {"permuted": base.permute(2, 0, 1), "sliced": base[1:, ::2, 3], "expanded": base[0, :1].expand(3, 6)}
kinds |= {"scalar": base[2, 3, 4], "empty": base[:0], "parameter": torch.nn.Parameter(base[3]), "signs": base > 0}
for dtype in "float64 float16 bfloat16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz int8 int64".split():  # noqa: SIM905
    kinds[dtype] = base.to(getattr(torch, dtype)).transpose(0, 1)
torch.save(kinds, HERE / "kinds.pt")
np.savez(HERE / "kinds.npz", **{name: tensor.detach().double().numpy() for name, tensor in kinds.items()})
torch.save({"x": base, "sparse": base.to_sparse(), "array": base.numpy(), "negated": base._neg_view()}, HERE / "odd.pt")
torch.save({"value": base[0], "meta": {"name": "x", "step": 0}}, HERE / "sglang.pt")
