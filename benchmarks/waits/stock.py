"""The scripts that one would write in place of our commands: `stock.py NAME ARGUMENT...`.

They use no metalearn, and each imports only what it needs. They sort by length, pad to the batch,
use fused AdamW, and run in bf16 where the device has it.
"""

import json
import pickle
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

lazy import numpy as np
lazy import pandas
lazy import torch
lazy import transformers
lazy from matplotlib.figure import Figure
lazy from scipy import linalg, stats
lazy from scipy.spatial.distance import cdist
lazy from sklearn.cluster import KMeans
lazy from sklearn.decomposition import PCA
lazy from sklearn.linear_model import LogisticRegression
lazy from sklearn.model_selection import cross_val_score

Rows = list[dict[str, str]]
LABELS = ["entailment", "neutral", "contradiction"]
BATCH = 32


def read(path: str) -> Rows:
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def texts_of(rows: Rows) -> list[Any]:
    return [row.get("text") or (row["premise"], row["hypothesis"]) for row in rows]


def device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def has_bf16() -> bool:
    on_cpu = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.cuda.is_bf16_supported(False) if device() == "cuda" else on_cpu


def autocast() -> Any:
    return torch.autocast(device(), torch.bfloat16, enabled=has_bf16())


def load(folder: str, head: str = "", **options: Any) -> tuple[Any, Any]:
    model = getattr(transformers, f"AutoModel{head}").from_pretrained(folder, **options)
    return model.to(device()), transformers.AutoTokenizer.from_pretrained(folder)


def encode(tokenizer: Any, rows: Rows) -> Any:
    options = {"padding": True, "truncation": True, "max_length": 128, "return_tensors": "pt"}
    return tokenizer(texts_of(rows), **options).to(device())


def with_labels(tokenizer: Any, rows: Rows) -> dict[str, Any]:
    labels = torch.tensor([LABELS.index(row["label"]) for row in rows], device=device())
    return {**encode(tokenizer, rows), "labels": labels}


def by_length(rows: Rows) -> list[int]:
    return sorted(range(len(rows)), key=lambda n: sum(map(len, rows[n].values())))


def batches(tokenizer: Any, rows: Rows) -> Iterator[Any]:
    ordered = [rows[n] for n in by_length(rows)]
    return (encode(tokenizer, ordered[at : at + BATCH]) for at in range(0, len(rows), BATCH))


def embed(model: Any, tokenizer: Any, rows: Rows) -> Any:
    """Each row's mean token."""
    means = []
    with torch.inference_mode(), autocast():
        for batch in batches(tokenizer, rows):
            mask = batch["attention_mask"][..., None]
            means.append((model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1))
    return torch.cat(means).float().cpu().numpy()[np.argsort(by_length(rows))]


def adamw(model: Any) -> Any:
    return torch.optim.AdamW(model.train().parameters(), 2e-5, fused=True)


def update(optimizer: Any, loss: Any) -> None:
    loss.backward()
    torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
    optimizer.step()
    optimizer.zero_grad()


def save(model: Any, tokenizer: Any, folder: str) -> None:
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def tokenise(folder: str, file: str, output: str) -> None:
    tokenizer, rows, ids = transformers.AutoTokenizer.from_pretrained(folder), read(file), []
    for at in range(0, len(rows), 4096):
        texts = texts_of(rows[at : at + 4096])
        encoded = tokenizer(texts, truncation=True, max_length=128, return_attention_mask=False)
        ids += [np.array(one, np.int32) for one in encoded["input_ids"]]
    np.savez(output, ids=np.concatenate(ids), lengths=list(map(len, ids)))


def fit(folder: str, file: str, output: str) -> None:
    (model, tokenizer), rows = load(folder), read(file)
    features, labels = embed(model, tokenizer, rows), [row["label"] for row in rows]
    print(cross_val_score(LogisticRegression(), features, labels).mean())
    save(model, tokenizer, output)
    Path(output, "head.pickle").write_bytes(
        pickle.dumps(LogisticRegression().fit(features, labels))
    )


def predict(folder: str, file: str) -> None:
    rows, dtype = read(file), torch.bfloat16 if has_bf16() else torch.float32
    classify = transformers.pipeline("text-classification", folder, dtype=dtype)
    pairs = [
        {"text": rows[n]["premise"], "text_pair": rows[n]["hypothesis"]} for n in by_length(rows)
    ]
    found = classify(pairs, batch_size=BATCH, truncation=True, max_length=128, top_k=None)
    for place in np.argsort(by_length(rows)):
        print(json.dumps(found[place]))


def evaluate(folder: str, *files: str) -> None:
    """Three draws at 1 and 2 shots. Only the rows that are drawn are embedded, and once."""
    model, tokenizer = load(folder)
    for train, test in zip(map(read, files[::2]), map(read, files[1::2]), strict=True):
        queries, gold = embed(model, tokenizer, test), [row["label"] for row in test]
        pools = [[row for row in train if row["label"] == label] for label in set(gold)]
        drawn = [row for _ in range(3) for pool in pools for row in random.sample(pool, 2)]
        features = embed(model, tokenizer, drawn)
        labels = np.array([row["label"] for row in drawn])
        for draw in np.split(np.arange(len(drawn)), 3):
            for support in (draw[::2], draw):
                head = LogisticRegression().fit(features[support], labels[support])
                print(head.score(queries, gold))


def answer(folder: str, train: str, test: str, steps: str, length: str, output: str) -> None:
    model, tokenizer = load(folder, "ForQuestionAnswering")

    def windows(rows: Rows) -> list[tuple[dict[str, str], Any]]:
        encoded = tokenizer(
            [(row["question"], row["passage"]) for row in rows],
            truncation="only_second",
            max_length=int(length),
            stride=128,
            return_overflowing_tokens=True,
        )
        owners = [rows[n] for n in encoded["overflow_to_sample_mapping"]]
        return list(zip(owners, encoded.encodings, strict=True))

    def forward(batch: list[tuple[dict[str, str], Any]], **targets: Any) -> Any:
        inputs = tokenizer.pad({"input_ids": [one.ids for _, one in batch]}, return_tensors="pt")
        with autocast():
            return model(**inputs.to(device()), **targets)

    def span(row: dict[str, str], window: Any) -> list[int]:
        start = row["passage"].find(row["answer"])
        ends = (start, start + len(row["answer"]) - 1)
        return [(start >= 0 and window.char_to_token(end, 1)) or 0 for end in ends]

    optimizer, pool = adamw(model), windows(read(train))
    for _ in range(int(steps)):
        batch = random.sample(pool, 2)
        starts, ends = torch.tensor([span(*one) for one in batch], device=device()).T
        update(optimizer, forward(batch, start_positions=starts, end_positions=ends).loss)
    save(model.eval(), tokenizer, output)
    best: dict[str, tuple[float, bool]] = {}
    pool = sorted(windows(read(test)), key=lambda one: len(one[1]))
    for at in range(0, len(pool), 8):
        with torch.inference_mode():
            logits = forward(batch := pool[at : at + 8])
        for (row, window), starts, ends in zip(batch, *logits.to_tuple(), strict=True):
            inside = [n for n, part in enumerate(window.sequence_ids) if part == 1]
            scores = (starts[inside, None] + ends[inside]).exp().triu().tril(63)
            first, last = (inside[n] for n in divmod(int(scores.argmax()), len(inside)))
            text = row["passage"][window.offsets[first][0] : window.offsets[last][1]]
            found = float(scores.max()), text == row["answer"]
            best[row["question"]] = max(found, best.get(row["question"], found))
    print(np.mean([right for _, right in best.values()]))


def maml(folder: str, file: str, steps: str, output: str) -> None:
    """Only eager attention has a second derivative."""
    options = {"num_labels": 3, "attn_implementation": "eager"}
    model, tokenizer = load(folder, "ForSequenceClassification", **options)
    optimizer, theta, rows = adamw(model), dict(model.named_parameters()), read(file)
    pools = [[row for row in rows if row["label"] == label] for label in LABELS]

    def loss(weights: dict[str, Any]) -> Any:
        inputs = with_labels(tokenizer, list(map(random.choice, pools)))
        with autocast():
            return torch.func.functional_call(model, weights, (), inputs).loss

    for _ in range(int(steps)):
        gradients = torch.autograd.grad(loss(theta), list(theta.values()), create_graph=True)
        pairs = zip(theta.items(), gradients, strict=True)
        update(optimizer, loss({name: x.add(step, alpha=-1e-3) for (name, x), step in pairs}))
    save(model, tokenizer, output)


def dreca(folder: str, file: str) -> None:
    rows = read(file)
    points = PCA(0.99).fit_transform(embed(*load(folder), rows))
    for label in LABELS:
        print(KMeans(2, n_init=3).fit_predict(points[[row["label"] == label for row in rows]]))


def analyze(before: str, after: str, auxiliary: str, target: str, output: str) -> None:
    """In fp32, as ours is."""
    (old, tokenizer), new = load(before), transformers.AutoModel.from_pretrained(after).to(device())

    @torch.inference_mode()
    def states(model: Any, file: str) -> tuple[Any, Any]:
        firsts, tokens = [], []
        for batch in batches(tokenizer, read(file)):
            layers = torch.stack(model(**batch, output_hidden_states=True).hidden_states)
            firsts.append(layers[-1, :, 0])
            tokens.append(layers[:, batch["attention_mask"].bool()])
        return torch.cat(firsts).cpu().numpy(), torch.cat(tokens, 1).cpu().numpy()

    def cca(first: Any, second: Any) -> float:
        bases = [linalg.qr(one - one.mean(0), mode="economic")[0] for one in (first, second)]
        return linalg.svdvals(bases[0].T @ bases[1]).mean()

    (theirs, _), (ours, layers) = states(new, auxiliary), states(new, target)
    distances = cdist(theirs, ours, "cosine")
    print(max(distances.min(0).max(), distances.min(1).max()))
    left, right = (figure := Figure()).subplots(1, 2)
    left.scatter(*PCA(2).fit_transform(np.concatenate([theirs, ours])).T)
    right.plot(list(map(cca, states(old, target)[1], layers, strict=True)))
    figure.savefig(Path(output, "analysis.png"))


def report(output: str, *files: str) -> None:
    """Each stage's accuracy with its interval, and McNemar's test against the first."""
    tables = (pandas.read_json(file, lines=True) for file in files)
    right, rows = [table["gold"] == table["prediction"] for table in tables], []
    for own in right:
        interval = stats.binomtest(own.sum(), len(own)).proportion_ci(method="wilson")
        wins, differ = (own & ~right[0]).sum(), (own != right[0]).sum()
        rows.append([own.mean(), *interval, stats.binomtest(wins, max(1, differ)).pvalue])
    table = pandas.DataFrame(rows, columns=["accuracy", "low", "high", "p"])
    table.to_html(Path(output, "report.html"))
    table.to_csv(Path(output, "report.csv"))
    (figure := Figure()).subplots().plot(table["accuracy"])
    figure.savefig(Path(output, "report.png"))


def resume(folder: str, file: str, checkpoint: str, steps: str, output: str) -> None:
    """With no `output`, it writes the checkpoint."""
    model, tokenizer = load(folder, "ForSequenceClassification", num_labels=3)
    optimizer, rows = adamw(model), read(file)
    if output:
        for part, state in zip((model, optimizer), torch.load(checkpoint, mmap=True), strict=True):
            part.load_state_dict(state)
    for _ in range(int(steps)):
        with autocast():
            loss = model(**with_labels(tokenizer, random.sample(rows, 8))).loss
        update(optimizer, loss)
    if output:
        save(model, tokenizer, output)
    else:
        torch.save([model.state_dict(), optimizer.state_dict()], checkpoint)


if __name__ == "__main__":
    random.seed(0)
    globals()[sys.argv[1]](*sys.argv[2:])
