"""Scores an NLI file as final scoring does, and compares that with stock transformers in fp32.

It fails if any prediction differs. Times are processor seconds, with both models loaded.
"""

import argparse
import math
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from metalearn.config.settings import Lengths
from metalearn.data.examples import Text
from metalearn.engine import scoring
from metalearn.engine.world import World, claim_device
from metalearn.evaluation.frozen import FrozenModel
from metalearn.evaluation.given_rows import read_examples
from metalearn.paths import exists
from metalearn.tasks.nli import NLI
from metalearn.tasks.tokenising import store_of_texts


@torch.inference_mode()
def stock_logits(folder: Path, pairs: Sequence[Text]) -> np.ndarray:
    """In batches of 32 pairs of similar lengths, each padded to its longest."""
    model = AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    encoded = [tokenizer(*pair, truncation=True, max_length=Lengths().max_length) for pair in pairs]
    order = np.argsort([len(one["input_ids"]) for one in encoded])
    logits = np.zeros((len(pairs), model.config.num_labels), np.float32)
    began = time.process_time()
    for rows in np.split(order, range(32, len(order), 32)):
        batch = tokenizer.pad([encoded[row] for row in rows], return_tensors="pt")
        logits[rows] = model(**batch).logits
    print(f"Stock fp32: {time.process_time() - began:.1f} s")
    return logits[:, [model.config.label2id[label] for label in NLI.labels]]


def compare(folder: Path, file: Path, precision: str, reference: Path | None) -> bool:
    """Print the comparison. True if every prediction is the same."""
    kind, world = NLI(), World(claim_device(), alone=True)
    pairs = [one.text for one in read_examples(file, kind, False, {}) if not one.skip]
    expected = np.load(reference) if reference and exists(reference) else None
    if expected is None:
        expected = stock_logits(folder, pairs)
        if reference:
            np.save(reference, expected)
    model, store = FrozenModel(folder, world, precision), store_of_texts(folder, Lengths(), pairs)
    began = time.process_time()
    logits = model.outputs(store, kind)
    print(f"metalearn: {time.process_time() - began:.1f} s")
    for dtype, count in model.rows_run.items():
        print(f"  {count / len(pairs):.1%} of rows ran in {dtype}")
    ours, theirs = (torch.from_numpy(one).softmax(1) for one in (logits, expected))
    errors = (ours - theirs).abs().amax(1)
    print(f"Error in a row's probabilities: mean {errors.mean():.4f}, largest {errors.max():.4f}")
    different = int(np.sum(logits.argmax(1) != expected.argmax(1)))
    print(f"{different} of {len(pairs):,} predictions differ")
    return not different


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="The `model` folder of a stage.")
    parser.add_argument("file", type=Path)
    parser.add_argument("--precision", default="auto")
    parser.add_argument(
        "--reference", type=Path, help="A .npy file that keeps the stock logits for the next time."
    )
    parser.add_argument(
        "--always-int8", action="store_true", help="Keep to int8 even where it saves no time."
    )
    asked = parser.parse_args()
    if asked.always_int8:
        mock.patch.object(scoring, "time_saved", return_value=math.inf).start()
    sys.exit(not compare(asked.model, asked.file, asked.precision, asked.reference))


if __name__ == "__main__":
    main()
