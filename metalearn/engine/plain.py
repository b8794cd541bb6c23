"""The engine for a group of one rank: plain torch, on flat buffers."""

import torch
from torch import Tensor

from metalearn.config.settings import StageSettings
from metalearn.engine.base import Engine, Piece, adamw, parameter_groups
from metalearn.engine.mesh import Mesh
from metalearn.model.network import Network

_ALIGNMENT = 64  # matrix kernels want each weight to start on a vector boundary


class PlainEngine(Engine):
    def __init__(self, network: Network, mesh: Mesh, settings: StageSettings, dtype: torch.dtype) -> None:
        super().__init__(network, mesh)
        self.forward, self._clip = network, settings.clip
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
        gradients = self.zeros()
        for flat, gradient in zip(self.weights, gradients, strict=True):
            flat.grad = gradient
        network.to(mesh.world.device)
        self._gradients = {}
        for name, piece in self._pieces.items():
            self._parameters[name].data = self._working[piece.flat][piece.in_flat].view(self._shapes[name])
            self._gradients[name] = gradients[piece.flat][piece.in_flat].view(self._shapes[name])

    def _descend(self, loss: Tensor) -> None:
        parameters = [self._parameters[name] for name in self._gradients]
        gradients = list(self._gradients.values())
        torch._foreach_copy_(gradients, torch.autograd.grad(loss, parameters, materialize_grads=True))
        if self._clip:
            # Fused AdamW divides by this as it reads the gradients, which saves a pass over them.
            excess = (torch.nn.utils.get_total_norm(gradients) + 1e-6) / self._clip
            self._optimizer.grad_scale = excess.clamp(min=1.0)  # type: ignore[attr-defined]
        self._optimizer.step()
        self.refresh()

    def refresh(self) -> None:
        for working, master in zip(self._working, self.weights, strict=True):
            if working is not master:
                working.copy_(master)
