"""Turning an adapter into a whole model, which transformers loads with no peft."""

import shutil
from pathlib import Path

from metalearn.config.settings import Runtime
from metalearn.errors import UserError
from metalearn.files import publishing
from metalearn.model.adapter_folder import is_adapter
from metalearn.model.pretrained import find_model, read_description, tokenizer_files
from metalearn.paths import exists, is_dir, matching
lazy from metalearn.model.export import export_weights
lazy from metalearn.model.loading import load_model
lazy from metalearn.model.network import Network


def merge(model: str | Path, output: str | Path) -> Path:
    """Write a LoRA stage's model, with the adapter merged into its base, to a new folder."""
    adapter, output = find_model(str(model), Runtime().cache).folder, Path(output).resolve()
    if not is_adapter(adapter):
        raise UserError(f"{model} is a whole model already. transformers loads {adapter} as it is")
    if exists(output) and (not is_dir(output) or matching(output) or output == Path.cwd()):
        raise UserError(f"{output} exists. Name a new folder")
    with publishing(output) as scratch:
        write_merged(adapter, scratch)
    return output


def write_merged(adapter: Path, folder: Path) -> None:
    """Write the weights, configuration and tokenizer that a stage with no `lora` would."""
    description = read_description(adapter)
    hf_model = load_model(adapter, description.heads)
    network = Network(hf_model, description.heads)
    export_weights(hf_model, adapter, network, [], description, folder)
    # The adapter's configuration also has the stage's dropout.
    for path in (adapter / "config.json", *tokenizer_files(adapter)):
        shutil.copyfile(path, folder / path.name)
