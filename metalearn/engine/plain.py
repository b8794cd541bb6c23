"""The engine for a group of one rank: plain torch, on flat buffers."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from metalearn.config.settings import StageSettings
from metalearn.data.corpus import Batch
from metalearn.engine.base import Engine, Flat, Piece, adamw, parameter_groups
from metalearn.engine.mesh import Mesh
from metalearn.model.network import Network

_ALIGNMENT = 64  # matrix kernels want each weight to start on a vector boundary


class PlainEngine(Engine):
    def __init__(self, network: Network, mesh: Mesh, settings: StageSettings, dtype: torch.dtype) -> None:
        super().__init__(network, mesh)
        self.network = self.forward = network
        self._clip = settings.clip
        self._parameters = dict(network.stock.named_parameters())
        names = {parameter: name for name, parameter in self._parameters.items()}
        groups = parameter_groups(network, settings)
        self.weights, self._pieces = [], {}
        for index, group in enumerate(groups):
            end = 0
            for parameter in group["params"]:
                size = parameter.numel()
                self._pieces[names[parameter]] = Piece(index, slice(end, end + size), slice(None))
                end += -(-size // _ALIGNMENT) * _ALIGNMENT
            self.weights.append(torch.zeros(end, device=mesh.world.device))
            group["params"] = [self.weights[-1]]
        self.scatter(self._parameters, self.weights)
        self._optimizer = adamw(groups, settings)

        self._working = [flat.to(dtype) for flat in self.weights]  # in fp32, the master weights themselves
        self.gradients = self.zeros()
        network.to(mesh.world.device)
        for name, view in self.views(self._working).items():
            self._parameters[name].data = view
        self._gradient_views = self.views(self.gradients)

    def views(self, flats: Flat) -> dict[str, Tensor]:
        """Each parameter's part of `flats`. With one rank in the group, that is all of it."""
        return {name: flats[piece.flat][piece.in_flat].view(self._shapes[name]) for name, piece in self._pieces.items()}

    def forward_with(self, weights: Mapping[str, Tensor], batch: Batch, head: str) -> tuple[Tensor, Tensor]:
        """A forward pass under other fp32 weights, through which gradients reach them."""
        working = {f"stock.{name}": weight.to(self._working[0].dtype) for name, weight in weights.items()}
        return torch.func.functional_call(self.network, working, (batch, head))

    def apply_gradients(self, lr: float, heads: Collection[str]) -> None:
        """One clipped AdamW step on what `gradients` holds."""
        with self._stepping(lr, heads):
            self._update()

    def _descend(self, loss: Tensor) -> None:
        parameters = [self._parameters[name] for name in self._gradient_views]
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        torch._foreach_copy_(list(self._gradient_views.values()), gradients)
        self._update()

    def _update(self) -> None:
        for flat, gradient in zip(self.weights, self.gradients, strict=True):
            flat.grad = gradient
        if self._clip:
            # Fused AdamW divides by this as it reads the gradients, which saves a pass over them.
            excess = (torch.nn.utils.get_total_norm(self._gradient_views.values()) + 1e-6) / self._clip
            self._optimizer.grad_scale = excess.clamp(min=1.0)  # type: ignore[attr-defined]
        self._optimizer.step()
        self.refresh()

    def refresh(self) -> None:
        for working, master in zip(self._working, self.weights, strict=True):
            if working is not master:
                working.copy_(master)
