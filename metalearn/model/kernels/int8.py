"""Matrix products in 8-bit integers, for scoring on a CPU.

Weights get a scale for each output, and activations a range for each token. Alone that fails on
encoders like XLM-R, where a few input channels dwarf the rest. So a sample of real inputs is used
to centre the channels, to even them out against the weights (SmoothQuant, Xiao et al. 2023), and to
choose a few that stay in fp32 (LLM.int8, Dettmers et al. 2022).
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

_BREAK_EVEN_WIDTH = 230  # at which converting the activations costs what the product saves
_FP32_CHANNELS = 15
_SMOOTHING = 0.25
_RANGE_BYTES = 8  # torch ends each token's bytes with its step and its minimum, in fp32


@functools.cache
def has_fast_int8() -> bool:
    """Whether this CPU's int8 product is exact, and about twice as fast as fp32, or more."""
    has = torch.cpu.get_capabilities().get
    # Without VNNI, AVX-512 multiplies bytes only a third faster than floats.
    if not (has("avx512_vnni") or (has("avx2") and not has("avx512_f"))):
        return False
    try:
        weight = torch.tensor([[127.0, 1.0], [-64.0, -64.0]]).repeat(32, 32)
        product = _Product(weight, torch.ones(len(weight)))
        return bool((product(torch.full((32, 64), 255).byte()) == 255 * weight.sum(1)).all())
    except AttributeError, RuntimeError:  # these operators are private, and some builds lack them
        return False


def time_saved(encoder: nn.Module) -> float:
    """The share of an fp32 pass that `quantise` saves with AVX2, by a fit to measured passes."""
    layers = _in_layers(encoder).values()
    total = sum(weight.numel() for one in layers for weight in one.parameters(recurse=False))
    saved = sum(_saving(one) * one.weight.numel() for one in layers if _saving(one))
    return saved / max(1, total)


def quantise(encoder: nn.Module) -> None:
    """Replace the wide matrices of the layers with int8 ones. The next batch calibrates them."""
    for name, module in _in_layers(encoder).items():
        if _saving(module):
            encoder.set_submodule(name, Int8Linear(module))


def _in_layers(encoder: nn.Module) -> dict[str, Any]:
    """By name, the modules inside the encoder's lists of layers."""
    modules = dict(encoder.named_modules())
    lists = tuple(f"{name}." for name, one in modules.items() if isinstance(one, nn.ModuleList))
    return {name: one for name, one in modules.items() if name.startswith(lists)}


def _saving(module: nn.Module) -> float:
    if type(module) is not nn.Linear or module.in_features % 2:
        return 0.0
    return max(0.0, 1 - _BREAK_EVEN_WIDTH / min(module.weight.shape)) / 2


class Int8Linear(nn.Module):
    """Stands in for an fp32 `nn.Linear` in inference. Its first input is its calibration sample."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias  # some models read these themselves
        self._product: _Product | None = None

    def forward(self, input: Tensor) -> Tensor:
        tokens = input.flatten(0, -2)
        self._product = self._product or self._calibrate(tokens)
        smoothed = torch.addcmul(self._shift, tokens, self._factor)
        # Made for embedding tables, and the only operator that quantises each row in one pass.
        quantised = torch.ops.quantized.embedding_bag_byte_prepack(smoothed)
        step, minimum = quantised[:, -_RANGE_BYTES:].clone().view(torch.float32).split(1, dim=1)
        output = self._product(quantised)
        torch.addcmul(self._offset, output, step, out=output)
        outliers = tokens.gather(1, self._outliers.expand(len(tokens), -1))
        output.addmm_(torch.cat([minimum, outliers], dim=1), self._fp32_weight)
        return output.unflatten(0, input.shape[:-1])

    def _calibrate(self, tokens: Tensor) -> _Product:
        weight, mean = self.weight, tokens.mean(0)
        centred = tokens - mean
        token_size, weight_size = _channel_sizes(centred), _channel_sizes(weight)
        self._outliers = (centred.abs().amax(0) * weight_size).topk(_FP32_CHANNELS).indices
        smoothing = token_size**_SMOOTHING / weight_size ** (1 - _SMOOTHING)
        self._factor = smoothing.reciprocal()
        for vector in (mean, smoothing, self._factor):
            vector[self._outliers] = 0
        self._shift = -mean * self._factor
        self._offset = (weight * mean).sum(1) + (0 if self.bias is None else self.bias)
        integers, scales = _round_rows(weight * smoothing)
        # The first row multiplies each token's minimum, which its bytes leave out.
        self._fp32_weight = torch.cat([(integers.sum(1) * scales)[None], weight.T[self._outliers]])
        return _Product(nn.functional.pad(integers, (0, _RANGE_BYTES)), scales)


def _channel_sizes(rows: Tensor) -> Tensor:
    """Each column's root mean square, with a floor for columns that happen to be quiet."""
    sizes = rows.square().mean(0).sqrt()
    return sizes + 0.3 * sizes.mean() + 1e-12


def _round_rows(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The integers for a matrix, and the scale of each row.

    Without VNNI, the products of two neighbouring weights are added in 16 bits, which saturate if
    the two sum to more than 128. Keeping to that everywhere gives every CPU the same integers.
    """
    neighbours = weight[:, ::2] + weight[:, 1::2]
    largest = torch.maximum(weight.abs().amax(1), neighbours.abs().amax(1))
    scales = (largest / 127).clamp(min=torch.finfo(largest.dtype).tiny)
    return (weight / scales[:, None]).round_(), scales


class _Product:
    """oneDNN's product of unsigned bytes with `integers`, times the scale of each output."""

    def __init__(self, integers: Tensor, scales: Tensor) -> None:
        packed = torch.ops.onednn.qlinear_prepack(integers.to(torch.int8), None)
        self._weight = packed, scales, torch.zeros(len(scales), dtype=torch.long)

    def __call__(self, tokens: Tensor) -> Tensor:
        return torch.ops.onednn.qlinear_pointwise(
            tokens, 1.0, 0, *self._weight, None, 1.0, 0, torch.float32, "none", [], ""
        )
