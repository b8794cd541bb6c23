import functools
import gc
import json
import os
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from metalearn.process import tune_process
lazy from metalearn.cli import app
lazy from metalearn.engine import plain
lazy from metalearn.engine.learner import Learner
lazy from metalearn.engine.plain import PlainEngine
lazy from tests.helpers import base_settings
lazy from tests.tiny import SAMPLE, write_model

tune_process()
# Set before torch or wandb is imported, and inherited by every process that a test starts.
os.environ |= {"OMP_NUM_THREADS": "1", "WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false"}
# Or, on a GPU, the stock models that we compare with would fetch kernels from the hub.
os.environ["USE_HUB_KERNELS"] = "NO"
# Only tests that ask for the public data may see it. It is kept under another name for pytest's own
# workers.
REAL_DATA = os.environ.setdefault("METALEARN_TEST_DATA", os.environ.pop("METALEARN_DATA", ""))


# A deprecation that names one of our modules as the caller is an error, here and in the processes
# that tests start.
OURS = "/(metalearn|benchmarks|tests)(\\.|$)/"
DEPRECATIONS = [
    *(
        f"error::{category}:{OURS}"
        for category in ("DeprecationWarning", "PendingDeprecationWarning", "FutureWarning")
    ),
    f"error:/.*deprecated/::{OURS}",
]
os.environ["PYTHONWARNINGS"] = ",".join(DEPRECATIONS)


def pytest_configure(config):
    # Hypothesis cannot see references from the objects that `quick_collections` freezes.
    config.addinivalue_line("filterwarnings", "ignore:It looks like `register_random`")
    for entry in DEPRECATIONS:
        config.addinivalue_line(
            "filterwarnings", entry.replace("/", "")
        )  # pytest's patterns have no slashes


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["METALEARN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def quick_collections():
    """Each stage collects garbage, which would walk through all of torch and transformers."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or extension modules report leaks at exit


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a tiny model of any type."""

    @functools.cache
    def folder(model_type="xlm-roberta", topics=False):
        return write_model(tmp_path_factory.mktemp(model_type), model_type, topics=topics)

    return folder


@pytest.fixture
def base(tiny, tmp_path):
    """An experiment with no stages yet, on the tiny XLM-R and the synthetic sample."""
    return base_settings(tiny(), tmp_path / "runs")


@pytest.fixture
def real_data():
    if not REAL_DATA:
        pytest.skip("set METALEARN_DATA to a folder with the public data sets (see docs/data.md)")
    return Path(REAL_DATA)


@pytest.fixture
def server(tmp_path):
    """A loopback server with one sample file: its address, and the requests that it has had."""
    requests, served = [], tmp_path / "served"
    served.mkdir()
    shutil.copy(SAMPLE / "en.dev.tsv", served)

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

        def copyfile(self, source, output):
            output.write(source.read(100 if "cut" in self.path else -1))

    with ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=served)
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


@pytest.fixture
def seen(monkeypatch):
    """What the product drew, and each step's loss and unclipped gradients."""
    seen = {"batches": [], "losses": [], "gradients": []}
    forward, step, gradients_of = Learner.forward, PlainEngine.step, plain._gradients
    monkeypatch.setattr(
        plain, "_CHUNK", {"cpu": 768, "cuda": 768}
    )  # so that parameters straddle chunks

    def recording_forward(learner, examples, *position):
        seen["batches"].append(examples.tolist())
        return forward(learner, examples, *position)

    def recording_step(engine, loss, *arguments):
        seen["losses"].append(loss.item())
        seen["tokens"] = getattr(engine.network.hf_model.get_input_embeddings(), "tokens", None)
        step(engine, loss, *arguments)

    def recording_gradients(*arguments):
        gradients = gradients_of(*arguments)
        seen["gradients"].append(
            {name: gradient.cpu().clone() for name, gradient in gradients.items()}
        )
        return gradients

    monkeypatch.setattr(Learner, "forward", recording_forward)
    monkeypatch.setattr(PlainEngine, "step", recording_step)
    monkeypatch.setattr(plain, "_gradients", recording_gradients)
    return seen


@pytest.fixture
def command(capsys):
    """Runs a command in this process, and gives its JSON."""

    def run(*arguments):
        capsys.readouterr()
        app([*map(str, arguments), "--json"], standalone_mode=False)
        return json.loads(capsys.readouterr().out)

    return run
