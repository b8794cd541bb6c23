"""Taking a model through all that a stage does with it, on a few texts and in a scratch folder."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
lazy import transformers

from metalearn.data.corpus import Batch
from metalearn.errors import UserError, describe
from metalearn.model.copies import for_scoring
from metalearn.model.description import Head, ModelDescription
from metalearn.model.export import export_weights
from metalearn.model.layers import freeze
from metalearn.model.loading import load_model, quieten_transformers
from metalearn.model.network import Network, Weights
from metalearn.model.pretrained import Pretrained, weight_files
from metalearn.model.shrunken import write_shrunken
from metalearn.model.tokenizer import export_tokenizer, load_tokenizer
from metalearn.model.vocabulary import keep_only_tokens

# Of different lengths, so that one is padded.
_PAIRS = [("the man has 2 dogs and a cat .", "a man has 3 pets ."), ("who is it ?", "it is me")]
_USES = {"classifier": "classification", "span": "QA", "reasoning": "DROP"}
_SMALL_MODEL_BYTES = 20e6
_TOLERANCE = 2e-3
_CPU = torch.device("cpu")


class Trial:
    """One model, with the heads that it is to have and the most tokens that it is to read."""

    def __init__(self, model: Pretrained, heads: Sequence[Head], longest: int) -> None:
        self._model, self._heads, self._longest = model, list(heads), longest
        tokenizer = load_tokenizer(model.folder)
        self._batch = _as_batch(tokenizer(_PAIRS))
        long_pair = [tuple(f"{text} " * (longest // 4) for text in _PAIRS[0])]
        self._long_batch = _as_batch(tokenizer(long_pair, truncation=True, max_length=longest))

    @torch.inference_mode(False)
    @torch.enable_grad()
    def run(self, prototypes: bool, by_layer: bool) -> None:
        """Raises a UserError that says what the model cannot do."""
        quieten_transformers()
        uses = " and ".join(dict.fromkeys(_USES[head.type] for head in self._heads))
        with tempfile.TemporaryDirectory(prefix="metalearn-") as scratch, torch.random.fork_rng([]):
            start = self._stand_in(Path(scratch, "start"))
            with _trying(f"be trained for {uses}"):
                network = self._network(start)
                weights = self._trained(network)
                scoring = for_scoring(network, weights, torch.float32, _CPU)
                outputs = self._outputs(scoring)
                scoring.backbone.last_states(self._batch)
            if any(logits.isnan().any() for logits in outputs):
                raise UserError("its outputs are not numbers: its weights are broken")
            with _trying(f"read {self._longest} tokens at once"):
                scoring(self._long_batch, self._heads[0].name)
            if prototypes and network.heads.output_module("classifier").bias is None:
                raise UserError("its classifier has no bias, which ProtoNet and ProtoMAML need")
            if by_layer:
                self._try_freezing(network)
            with _trying(f"be exported for {_USES[self._heads[0].type]}"):
                self._try_export(start, network, weights, outputs, Path(scratch, "model"))

    def _stand_in(self, folder: Path) -> Path:
        """A shrunken copy or, where there can be none, the model itself."""
        if (
            sum(path.stat().st_size for path in weight_files(self._model.folder))
            > _SMALL_MODEL_BYTES
        ):
            with suppress(Exception):
                write_shrunken(self._model, folder)
                return folder
        return self._model.folder

    def _network(self, folder: Path) -> Network:
        hf_model = load_model(folder, self._heads)
        keep_only_tokens(hf_model, np.union1d(self._batch.ids, self._long_batch.ids))
        return Network(hf_model, self._heads).train()

    def _trained(self, network: Network) -> Weights:
        """Run a backward pass. Noise stands in for its update, so that every weight changes."""
        for head in self._heads:
            network(self._batch, head.name)[1].tanh().sum().backward()
        return {
            name: weight + torch.randn_like(weight) * (0.1 * weight.abs() + 0.01)
            for name, weight in network.weights().items()
        }

    @torch.no_grad()
    def _outputs(self, network: Network) -> list[Tensor]:
        """Each head's logits, without those of padding."""
        logits = (network(self._batch, head.name)[1] for head in self._heads)
        real = torch.from_numpy(np.arange(self._batch.lengths.max()) < self._batch.lengths[:, None])
        return [one[real] if one.ndim == 3 else one for one in logits]

    def _try_freezing(self, network: Network) -> None:
        with _trying("be used with frozen_layers or layer_decay"):
            freeze(network.hf_model, network.hf_model.config.num_hidden_layers)
            if network.backbone.all_states(self._batch)[-2].requires_grad:
                raise ValueError("it has weights that belong to no one layer")

    def _try_export(
        self, start: Path, network: Network, weights: Weights, outputs: list[Tensor], folder: Path
    ) -> None:
        hf_model = load_model(start, self._heads)
        description = ModelDescription(heads=self._heads)
        export_weights(hf_model, start, network, weights.items(), description, folder)
        export_tokenizer(self._model.folder, self._longest, folder)
        reloaded = Network(load_model(folder, self._heads, seed=1), self._heads).eval()
        for before, after in zip(outputs, self._outputs(reloaded), strict=True):
            _require_same(before, after, "it gives other outputs when it is loaded again")
        if self._heads[0].type != "reasoning":
            theirs = _logits_in_transformers(folder, self._heads[0])
            _require_same(outputs[0], theirs, "transformers gives other outputs")


@torch.no_grad()
def _logits_in_transformers(folder: Path, head: Head) -> Tensor:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    inputs = tokenizer(_PAIRS, padding=True, return_tensors="pt")
    options = {"trust_remote_code": False, "use_kernels": False}
    if head.type == "classifier":
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, **options)
        return model(**inputs).logits
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(folder, **options)
    spans = model(**inputs)
    logits = torch.stack([spans.start_logits, spans.end_logits], -1)
    return logits[inputs.get("attention_mask", inputs.input_ids != tokenizer.pad_token_id).bool()]


def _as_batch(encoded: Any) -> Batch:
    ids, lengths = np.concatenate(encoded.input_ids), np.array(list(map(len, encoded.input_ids)))
    types = np.concatenate(encoded.get("token_type_ids", [np.zeros_like(ids)]))
    return Batch(ids, types, lengths, targets=np.zeros_like(lengths))


def _require_same(ours: Tensor, other: Tensor, problem: str) -> None:
    tolerance = _TOLERANCE * float(ours.abs().max())
    if ours.shape != other.shape or not torch.allclose(ours, other, rtol=0, atol=tolerance):
        raise UserError(problem)


@contextmanager
def _trying(what: str) -> Iterator[None]:
    try:
        yield
    except OSError:  # the disk's fault, and not the model's
        raise
    except Exception as error:  # each architecture fails in its own way
        raise UserError(f"it cannot {what} ({describe(error)})") from None
