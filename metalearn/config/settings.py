"""What an experiment file may say. Each method adds its own stage settings, beside its code."""

import os
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from metalearn.config.base import Names, Settings, on_or_off, one_or_many
from metalearn.config.tasks import SPLITS as SPLITS
from metalearn.config.tasks import ReadOptions as ReadOptions
from metalearn.config.tasks import Source as Source
from metalearn.config.tasks import Task
from metalearn.errors import UserError

# The rate that suits MiniLM. An Adam step of one size changes a wider layer's output more.
_NARROW_WIDTH, _NARROW_LR = 384, 1e-4
# An adapter moves a matrix in only a few directions, and so needs longer steps.
_LORA_LR_FACTOR = 10

Precision = Literal["auto", "bf16", "fp16", "fp32"]


def _without_repeats[T](values: list[T]) -> list[T]:
    return list(dict.fromkeys(values))


def _from_environment(name: str) -> Path | None:
    return Path(os.environ[name]) if os.environ.get(name) else None


def _default_cache() -> Path:
    user_cache = _from_environment("XDG_CACHE_HOME") or Path.home() / ".cache"
    return _from_environment("METALEARN_CACHE") or user_cache / "metalearn"


# Order and repeats mean nothing in a set of tasks, so they must not change a stage's name.
TaskNames = Annotated[Names, AfterValidator(lambda names: sorted(set(names)))]
# It becomes part of file names and metric names.
TaskName = Annotated[str, Field(pattern=r"^\w[\w.+ -]*$")]
AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
Fraction = Annotated[float, Field(ge=0, lt=1)]
_CHOSEN = ("ranks", "shards", "zero")
Kernels = Literal["auto", "padded", "packed", "varlen", "graphs"]


class Lora(Settings):
    """What `lora` takes. `lora: true` gives these defaults."""

    rank: PositiveInt = 16
    """The rank of each matrix's update."""
    alpha: PositiveFloat = 32.0
    """The update is multiplied by `alpha` / `rank`, as in peft."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


class StageSettings(Settings):
    """What `train` and `finetune` take, whatever the method."""

    NEUTRAL: ClassVar[dict[str, Any]] = {
        "frozen_layers": None,
        "layer_decay": 1,
        "adam_beta1": 0.9,
        "ema_decay": 0,
        "min_steps": 0,
        "lora": None,
    }
    """Values that are left out of a stage's name, so that adding a setting renames no stage."""

    method: str = "supervised"
    """supervised, reptile, protonet, maml, protomaml, ridge, distill, or one of your own."""
    tasks: TaskNames = []
    """The tasks to train on. `finetune` defaults to the target."""
    add_target: bool = False
    """Add the target to `tasks`."""
    score: TaskNames = []
    """Further tasks to score this stage on."""
    examples_per_class: PositiveInt | None = None
    """Train on only this many of the target's examples of each class (or questions). The seed picks
    them."""
    steps: NonNegativeInt | None = None
    """The stage's length. 0 only scores the model."""
    epochs: PositiveFloat | None = None
    """The length in passes over the data, instead of `steps`. With neither: 2 to train, 5 to
    fine-tune."""
    min_steps: NonNegativeInt = 0
    """The fewest steps that `epochs` may come to. It is 100 for a stage that gives no length."""
    lr: PositiveFloat | None = None
    """AdamW's learning rate. The default falls with the encoder's width: 1e-4 for MiniLM, 3.5e-5
    for a base model and 2.3e-5 for a large one. With `lora`, it is ten times that."""
    reasoning_lr_factor: PositiveFloat = 10.0
    """How many times `lr` DROP's number-aware heads learn at. With `lora`, the default is 1."""
    lora: Annotated[Lora | None, BeforeValidator(on_or_off)] = None
    """true, or LoRA's settings, to freeze the encoder and train a small adapter and the heads."""
    frozen_layers: NonNegativeInt | None = None
    """Leave the embeddings and this many of the lowest layers as they are. 0 freezes the embeddings
    alone."""
    layer_decay: float = Field(1.0, gt=0, le=1)
    """Each layer, and then the embeddings, learn at this share of the rate above. The heads learn
    at `lr`."""
    schedule: Literal["constant", "linear"] = "linear"
    """Whether the rate stays, or falls to 0 over the stage."""
    warmup: Fraction = 0.1
    """The share of the steps over which the rate first rises."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's decay, on matrices and not on biases or norms."""
    adam_beta1: Fraction = 0.9
    """AdamW's momentum: the share of its mean gradient that a step keeps."""
    adam_epsilon: PositiveFloat = 1e-8
    """AdamW's epsilon."""
    clip: NonNegativeFloat = 5.0
    """The largest gradient norm. 0 turns clipping off."""
    ema_decay: Fraction = 0.0
    """Score and keep a moving average of the weights, which fades by this factor at each step. 0
    turns it off."""
    eval_every: PositiveInt | None = None
    """Steps between scorings on dev. The default is a fifth of the stage, and at least 20."""

    @model_validator(mode="before")
    @classmethod
    def _lora_defaults(cls, given: Any) -> Any:
        if isinstance(given, dict) and on_or_off(given.get("lora")) is not None:
            return {"reasoning_lr_factor": 1.0} | given  # `lr` is already that much higher
        return given

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("give steps or epochs, not both")
        return self

    @property
    def optimiser_copies(self) -> int:
        """The size of the optimiser's state in a checkpoint, in copies of the weights."""
        return self.adam_moments

    @property
    def adam_moments(self) -> int:
        """With `adam_beta1=0`, the first moment is the gradient itself and is not kept."""
        return 2 if self.adam_beta1 else 1

    @property
    def freezes_encoder(self) -> bool:
        return False

    def head_lr_factors(self) -> dict[str, float]:
        """How many times `lr` a head learns at, for those where that is not 1."""
        return {"reasoning": self.reasoning_lr_factor}

    def defaults_for_width(self, width: int) -> dict[str, float]:
        """The values of the settings that were left as None, for an encoder of this width."""
        lr = _NARROW_LR * min(1, _NARROW_WIDTH / width) ** 1.5
        return {"lr": _LORA_LR_FACTOR * lr if self.lora else lr}

    def for_width(self, width: int) -> Self:
        """These settings, with those that depend on the encoder's width filled in."""
        defaults = self.defaults_for_width(width)
        unset = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return self.model_copy(update=unset)

    def identity(self) -> dict[str, Any]:
        """The settings that decide the result, which go into the stage's name."""
        settings = self.model_dump(mode="json", exclude={"score"})
        return {
            key: value
            for key, value in settings.items()
            if (key, value) not in self.NEUTRAL.items()
        }

    def training_tasks(self) -> list[str]:
        """Every task whose training rows the stage sees."""
        return self.tasks


class Parallel(Settings):
    """The rank layout. It changes the speed and never the experiment.

    A launch chooses for each job those of `ranks`, `shards` and `zero` that are not stated.
    """

    ranks: PositiveInt = 1
    """Processes, one for each GPU. Unless you state it, a cluster's jobs, and those that need
    shards, get [more by themselves](layouts.md). auto undoes a file's value."""
    shards: PositiveInt = 1
    """Ranks that share each of Reptile's inner loops. Other methods shard over all ranks. Unless
    you state it, it is raised if the stage needs that."""
    zero: Literal[1, 2, 3] = 2
    """The ZeRO stage wherever ranks share a step. Unless you state it, it is 3 where 2 would not
    fit."""
    timeout_minutes: PositiveFloat = 30.0
    """How long a rank waits for the others before the stage fails as hung."""

    @model_validator(mode="before")
    @classmethod
    def _auto_is_unstated(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: one for key, one in given.items() if key not in _CHOSEN or one != "auto"}

    @model_serializer(mode="wrap")
    def _unstated_is_auto(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Or else settings that are written out and read again would state the whole layout."""
        return {
            key: "auto" if key in _CHOSEN and not self.states(key) else one
            for key, one in dump(self).items()
        }

    def states(self, name: str) -> bool:
        """Whether the setting was given. One that was not is chosen for each job."""
        return name in self.model_fields_set


class Memory(Settings):
    """Ways to fit a large model or batch. Like the layout, they never change the experiment."""

    micro_batches: PositiveInt = 1
    """Passes that the gradient of each supervised or Reptile batch is accumulated over."""
    recompute: Literal["auto"] | bool = "auto"
    """Checkpoint activations by layer. auto does so for a batch whose activations would fill a
    quarter of memory."""


class Checkpointing(Settings):
    """When a stage saves its progress."""

    minutes: PositiveFloat = 10.0
    """Time between checkpoints."""
    steps: PositiveInt | None = None
    """Also save at every multiple of this many steps."""


class MaxRows(Settings):
    """A cap on each task's rows, for quick runs.

    The subset is random, and the same for every seed.
    """

    train: PositiveInt | None = None
    """Training rows."""
    dev: PositiveInt | None = None
    """Dev rows."""
    test: PositiveInt | None = None
    """Test rows."""
    unlabelled: PositiveInt | None = None
    """Unlabelled rows, before any pairs are made from them."""


class Wandb(Settings):
    """Where runs are logged."""

    mode: Literal["auto", "offline", "disabled"] = "auto"
    """auto follows $WANDB_MODE, and otherwise is online if you are logged in and the server
    answers, else offline."""
    project: str = Field(default_factory=lambda: os.environ.get("WANDB_PROJECT") or "metalearn")
    """The default is $WANDB_PROJECT, or else metalearn."""
    entity: str | None = None
    """The team. The default is that of your login."""

    @model_validator(mode="before")
    @classmethod
    def _follow_environment(cls, given: Any) -> Any:
        asked = os.environ.get("WANDB_MODE")
        if (
            isinstance(given, dict)
            and given.get("mode", "auto") == "auto"
            and asked in ("offline", "disabled")
        ):
            return given | {"mode": asked}
        return given


class Runtime(Settings):
    """Where and how stages run. None of it is part of a stage's identity."""

    out: AbsolutePath = Path("runs")
    """The folder that holds the stages' folders."""
    cache: AbsolutePath = Field(default_factory=_default_cache)
    """Downloads and tokenised data. The default is $METALEARN_CACHE, or else ~/.cache/metalearn."""
    data_dir: AbsolutePath | None = Field(
        default_factory=lambda: _from_environment("METALEARN_DATA")
    )
    """A folder whose files stand in for downloads. The default is $METALEARN_DATA."""
    parallel: Parallel = Parallel()
    memory: Memory = Memory()
    kernels: Kernels = "auto"
    """How the encoder runs: padded, packed, varlen, graphs, or auto for the fastest that each
    stage can use, and that agrees with transformers on the device."""
    checkpoint: Checkpointing = Checkpointing()
    wandb: Wandb = Field(default_factory=Wandb)

    def with_ranks(self, ranks: int) -> Self:
        """These settings for the ranks that there really are, which a scheduler or torchrun may
        decide."""
        if ranks % self.parallel.shards:
            raise UserError(
                f"parallel.shards is {self.parallel.shards}, "
                f"which does not divide the {ranks} rank(s)"
            )
        parallel = self.parallel.model_copy(update={"ranks": ranks})
        return self.model_copy(update={"parallel": parallel})


class Lengths(Settings):
    """How many tokens each kind of task keeps."""

    max_length: Annotated[int, Field(ge=8)] = 128
    """Tokens kept of each text or pair to classify."""
    qa_max_length: Annotated[int, Field(ge=16)] = 384
    """Tokens in each QA window. The question may take a sixth of them."""
    drop_max_length: Annotated[int, Field(ge=16)] = 512
    """Tokens in each DROP window. The question may take a sixth of them."""
    qa_overlap: NonNegativeInt = 128
    """Passage tokens that one QA or DROP window shares with the next, up to half of those in it."""


class ModelSettings(Lengths):
    """What every stage and evaluation of an experiment has in common."""

    model: str = "FacebookAI/xlm-roberta-base"
    """A folder, a finished stage's folder, or a hub name with an optional `@revision`."""
    labels: Names | None = None
    """The names of the outputs of the model's own classifier, in order, where it calls them
    LABEL_0, LABEL_1 and so on."""
    seed: NonNegativeInt = 0
    """Decides new heads, sampling and dropout."""
    precision: Precision = "auto"
    """auto is bf16 where the hardware has it. Otherwise it is fp16 with loss scaling on a GPU, and
    fp32 on a CPU, where scoring may also use int8. Master weights are always fp32."""
    dropout: Fraction = 0.1
    """The rate of every dropout in the model."""
    max_rows: MaxRows = MaxRows()

    def lengths(self) -> Lengths:
        return Lengths(**{name: getattr(self, name) for name in Lengths.model_fields})


class Evaluate(Settings):
    """The `evaluate` section: which tasks the last model is measured on, and with how many rows."""

    tasks: Annotated[Names, AfterValidator(_without_repeats)] = []
    """The tasks to evaluate on. The default is the target."""
    shots: Annotated[
        list[NonNegativeInt],
        BeforeValidator(one_or_many),
        AfterValidator(_without_repeats),
        Field(min_length=1),
    ] = [0]
    """Rows of each label, from the task's training split. 0 uses the model's own head, or else
    the labels' names."""
    draws: PositiveInt = 5
    """How many times those rows are drawn. Every model gets the same ones."""
    adapt: Annotated[Names, Field(min_length=1)] = ["auto"]
    """ridge, ridge-by-hand, prototypes, logistic, logistic-names, finetune, or a list. auto is
    ridge where a task has labels, else finetune."""
    unlabelled: bool = False
    """Let the ridge head see up to 5,000 more rows of the training split, without their labels."""
    finetune: dict[str, Any] = {}
    """A stage's settings, for `adapt: finetune`. They lie over 100 steps of 16 rows."""
    save_models: bool = False
    """Keep each model that `adapt: finetune` trains, in its evaluation's folder."""


class Experiment(ModelSettings, Runtime):
    """All that an experiment file may say."""

    sources: str = "full"
    """What the built-in task names stand for: full, paper, small, demo, or a file like them."""
    tasks: dict[TaskName, Task] = {}
    """Your own tasks, by name. One replaces a built-in task of the same name."""
    kinds: dict[str, str] = {}
    """Treat every task of one kind as another, as in `{drop: drop-span}`."""
    target: str | None = None
    """The task to fine-tune on. Every stage is scored on its dev and test rows."""
    score: TaskNames = []
    """Further tasks whose dev and test rows every stage is scored on."""
    train: dict[str, Any] | list[dict[str, Any]] | None = None
    """A stage on auxiliary tasks, or a list of them. Each starts from the one before."""
    finetune: dict[str, Any] | None = None
    """One more stage, on the target."""
    evaluate: Evaluate | None = None
    """Few-shot evaluations of the last stage, or of `model` if there is none."""

    def runtime(self) -> Runtime:
        return Runtime(**{name: getattr(self, name) for name in Runtime.model_fields})
