"""A loaded model's weights, read again from its files when they are needed."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from metalearn.model.adapter_folder import is_adapter
from metalearn.model.heads import in_encoder
from metalearn.model.pretrained import weight_files
from metalearn.model.tensor_files import WHOLE, read_part

_COMPARED = slice(16)
_BLOCK = 2**23


class StartingWeights:
    """The weights that `hf_model` has now, just after it was loaded from `folder`.

    transformers maps the files into memory, where all that is read then stays. This holds only
    what the files lack in that form: the heads, a compact vocabulary, and whatever was converted.
    """

    def __init__(self, hf_model: Any, folder: Path) -> None:
        self.shapes: dict[str, torch.Size] = {}
        self._places: dict[str, tuple[Path, str]] = {}
        self._held: dict[str, Tensor] = {}
        stored = {}
        for path in weight_files(folder):
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    stored[key, *file.get_slice(key).get_shape()] = path, key
        may_be_merged, table = is_adapter(folder), hf_model.get_input_embeddings().weight
        for name, parameter in hf_model.named_parameters():
            weight, self.shapes[name] = parameter.detach().flatten(), parameter.shape
            bare = name.removeprefix(f"{hf_model.base_model_prefix}.")
            place = stored.get((name, *parameter.shape)) or stored.get((bare, *parameter.shape))
            # An adapter's update may leave the start of a matrix as it is in the base's file.
            compared = WHOLE if may_be_merged and parameter is not table else _COMPARED
            if (
                place
                and in_encoder(hf_model, name)
                and torch.equal(read_part(*place, compared), weight[compared])
            ):
                self._places[name] = place
            else:
                self._held[name] = weight.clone()

    def part(self, name: str, part: slice) -> Tensor:
        """A copy of part of a flattened weight."""
        if name in self._held:
            return self._held[name][part].clone()
        return read_part(*self._places[name], part)

    def whole(self, name: str) -> Tensor:
        return self.part(name, WHOLE).view(self.shapes[name])

    def blocks(self, name: str) -> Iterator[tuple[int, Tensor]]:
        """A weight in blocks of rows, each with the number of its first row."""
        rows, *others = self.shapes[name] or (1,)
        width = math.prod(others)
        step = max(1, _BLOCK // width)
        for first in range(0, rows, step):
            yield (
                first,
                self.part(name, slice(first * width, (first + step) * width)).view(-1, width),
            )
