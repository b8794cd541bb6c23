"""The workloads of `metalearn bench`, in only stock transformers, peft and torch.

plain is how the papers' code trains: fp32, padded to 128, the default AdamW.
tuned has every stock switch on: bf16 autocast where the device has bf16, padding to the batch,
sorted scoring, fused AdamW. It also reuses freed memory, as the process that it runs in does.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import AutoModel
lazy from peft import LoraConfig, get_peft_model

from metalearn.data.corpus import Corpus

_PLAIN_WIDTH, _SCORING_BATCH = 128, 32
_LORA_TARGETS = r"encoder\..*\.(query|key|value|dense)"


class Stock:
    """A model of BERT's family with an NLI head. An example is its number in `corpus`."""

    def __init__(
        self,
        model: Path,
        corpus: Corpus,
        device: torch.device,
        tuned: bool,
        has_bf16: bool,
        lora_rank: int | None = None,
    ) -> None:
        self.corpus, self.device, self.tuned = corpus, device, tuned
        self.autocast = tuned and has_bf16
        # Without the hub's kernels, which cannot be fetched offline.
        encoder: Any = AutoModel.from_pretrained(model, dtype=torch.float32, use_kernels=False)
        if lora_rank:
            encoder = get_peft_model(encoder, LoraConfig(r=lora_rank, target_modules=_LORA_TARGETS))
        self.encoder = encoder.to(device).train()
        self.head = torch.nn.Linear(encoder.config.hidden_size, 3, device=device)
        parameters = *encoder.parameters(), *self.head.parameters()
        self.weights: list[Tensor] = [one for one in parameters if one.requires_grad]
        self.adam = torch.optim.AdamW(self.weights, lr=1e-5, weight_decay=0.0, fused=tuned or None)
        self.theta: list[Tensor] = []

    def run(self, examples: np.ndarray) -> tuple[Tensor, Tensor]:
        """The pairs' embeddings and labels."""
        batch = self.corpus.batch(examples)
        width = batch.lengths.max() if self.tuned else _PLAIN_WIDTH
        real = np.arange(width) < batch.lengths[:, None]
        ids = np.full(real.shape, self.encoder.config.pad_token_id)
        ids[real] = batch.ids
        inputs, mask, labels = (
            torch.from_numpy(array).to(self.device) for array in (ids, real, batch.targets)
        )
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.autocast):
            return self.encoder(input_ids=inputs, attention_mask=mask).pooler_output.float(), labels

    def descend(self, loss: Tensor) -> None:
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.weights, 5.0)
        self.adam.step()
        self.adam.zero_grad()

    def finetune(self, examples: np.ndarray) -> None:
        embeddings, labels = self.run(examples)
        self.descend(cross_entropy(self.head(embeddings), labels))

    def reptile(self, queue: Sequence[np.ndarray]) -> None:
        """Each task of `queue` has a row of examples for each inner step."""
        if not self.theta:
            self.theta, self.mean = (
                [weight.detach().clone() for weight in self.weights] for _ in range(2)
            )
        for done, task in enumerate(queue, 1):
            for examples in task:
                self.finetune(examples)
            with torch.no_grad():
                torch.foreach.lerp_(self.mean, self.weights, 1 / done)
                if done == len(queue):
                    torch.foreach.lerp_(self.theta, self.mean, 1.0)
                torch.foreach.copy_(self.weights, self.theta)

    def protonet(self, support: np.ndarray, queries: np.ndarray) -> None:
        sizes = [len(support), len(queries)]
        embeddings, labels = self.run(np.concatenate([support, queries]))
        (known, asked), (known_labels, answers) = embeddings.split(sizes), labels.split(sizes)
        prototypes = torch.stack([known[known_labels == label].mean(0) for label in range(3)])
        distances = (asked[:, None] - prototypes).square().sum(-1)
        self.descend(cross_entropy(-distances, answers) + cross_entropy(self.head(asked), answers))

    @torch.inference_mode()
    def evaluate(self) -> None:
        self.encoder.eval()
        order = np.argsort(self.corpus.lengths) if self.tuned else np.arange(len(self.corpus))
        for start in range(0, len(order), _SCORING_BATCH):
            self.head(self.run(order[start : start + _SCORING_BATCH])[0]).argmax(-1).cpu()
