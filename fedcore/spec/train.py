"""spec.train: what a site does in a round, and how the hub combines and steers the rounds."""

from collections.abc import Iterator
from importlib.metadata import entry_points
from typing import Annotated, Any, Literal, Self

from pydantic import Field, WithJsonSchema, field_validator, model_validator
from pydantic.alias_generators import to_camel

from fedcore.core.errors import suggestion
from fedcore.core.own_code import Role
from fedcore.core.values import IfSet
from fedcore.spec.sections import ConflictError, Count, OwnCode, Section

Loss = Literal["cross-entropy", "focal"]
Compression = Literal["float16", "int8"]
SelectBy = Literal["macroF1", "weightedF1", "accuracy", "auroc", "kappa", "mae", "rmse", "dice", "loss"]
Need = Literal["single updates", "asynchrony", "server optimiser", "exact updates", "site state"]
Needs = frozenset[Need]
OWN_CODE: dict[str, Role] = {"trainer": "trainer", "transform": "transform", "criterion": "loss"}
STRATEGIES, PLUGIN = "fedcore.strategies", "plugin:"  # the entry point, and the prefix of another package's strategy
ROBUST = ("median", "trimmed-mean", "krum")
# Validation imports no strategy, as the operator cannot. So the strategies that have fields below declare their needs
# here, and any other's needs are checked when its run starts.
BUILT_IN_NEEDS: dict[str, Needs] = {
    **dict.fromkeys(("fedavg", "fedprox"), Needs()),
    **dict.fromkeys(("fedavgm", "fedadam"), Needs({"server optimiser"})),
    **dict.fromkeys(ROBUST, Needs({"single updates"})),
    "fedbuff": Needs({"single updates", "asynchrony"}),
}
ADAM_STEP = 0.01  # about how far FedAdam moves each weight in a round
MAX_RANK = 256


class Augmentation(Section):
    crop: float = Field(0.8, gt=0, le=1)
    """A random crop keeps at least this share of the area."""
    flip: bool | None = None
    """Mirror half of the images. By default yes, unless a class is named as a digit, a letter, "left" or "right"."""
    rotation: float = Field(10.0, ge=0, le=180)
    """Up to this many degrees either way."""
    shift: float = Field(0.05, ge=0, le=0.5)
    """Up to this share of the side either way."""
    colour: float = Field(0.2, ge=0, le=1)
    """Brightness, contrast and saturation each change by up to this share."""


class Lora(Section):
    rank: int = Field(4, ge=1, le=MAX_RANK)
    """The rank of each adapter. The size of an update grows in proportion."""


class Plateau(Section):
    patience: int = Field(10, ge=0, le=1_000_000)
    """The rate falls after more rounds than this with no new lowest validation loss."""
    factor: float = Field(0.1, gt=0, lt=1)
    """What the rate is then multiplied by."""


class EarlyStopping(Section):
    patience: Count = 5
    """Training ends after this many rounds with no new best."""


class Override(Section):
    from_round: Count
    """The first round that it holds for. Where entries overlap, the later one wins."""
    to_round: Count | None = None
    """The last. By default, the end of training."""
    learning_rate: float | None = Field(None, gt=0)
    """In place of `train.learningRate`. A plateau's cuts still apply."""
    local_epochs: Count | None = None
    """In place of `train.localEpochs`."""
    loss: Loss | None = None
    """In place of `train.loss`."""

    @model_validator(mode="after")
    def _runs_forwards(self) -> Self:
        if (self.to_round or self.from_round) < self.from_round:
            raise ConflictError("toRound", f"must be at least fromRound, {self.from_round}.")
        return self


class TrainSpec(Section):
    rounds: Count = 20
    """How many times the sites train and their updates are combined."""
    local_epochs: Count = 2
    """Passes over a site's training images in each round."""
    batch_size: Count = 8
    """Images in each optimiser step. With record-level noise, it is patients."""
    drop_last: bool = False
    """Leave out an epoch's last, partial batch, unless it is the only one."""
    optimizer: Literal["adamw", "sgd"] = "adamw"
    """`adamw` or `sgd`. It starts afresh in each round."""
    learning_rate: float = Field(1e-3, gt=0)
    """The sites' learning rate. To fine-tune with AdamW, the default is 3e-4, or 1e-4 without a warm-up, or 5e-5 for a
    vision transformer or an `hf:` model, or 3e-3 for `lora` with a warm-up."""
    warmup_steps: Annotated[int | None, IfSet] = Field(None, ge=0, le=1_000_000)
    """In each round, the rate rises evenly from zero over this many steps, or over all of them if there are fewer.
    It is 20 where BatchNorm is frozen by default and with `lora`, unless there is a `trainer`."""
    weight_decay: float = Field(1e-4, ge=0)
    """The optimiser's weight decay."""
    momentum: float = Field(0.9, ge=0, lt=1)
    """For `sgd`."""
    loss: Loss = "cross-entropy"
    """`cross-entropy` or `focal`."""
    focal_gamma: float = Field(2.0, ge=0, le=100)
    """For `focal`: how strongly easy images are played down."""
    class_weights: bool = False
    """Weigh each image by the inverse of its class's frequency at the site."""
    logit_adjustment: bool | None = None
    """Each site trains with its own log class shares added to the logits, and its update is weighted by how mixed its
    classes are. By default it is on
    [where the sites' classes differ](../explanation/federated-training.md#non-iid-data)."""
    label_smoothing: float = Field(0.0, ge=0, lt=1)
    """The share of the target that is spread over all classes."""
    select_by: Annotated[SelectBy | None, IfSet] = None
    """The validation metric that chooses the best round: `macroF1`, `weightedF1`, `accuracy`, `auroc`, `kappa`, `mae`,
    `rmse`, `dice` or `loss`. [The default depends on the task](../explanation/evaluation.md#the-best-round)."""
    augmentation: Augmentation | None = None
    plateau: Plateau | None = None
    early_stopping: EarlyStopping | None = None
    overrides: list[Override] | None = None
    freeze_backbone: bool = False
    """Train only what follows the backbone. Without `augmentation`, each image's features are computed once."""
    lora: Annotated[Lora | None, IfSet] = None
    """Train only the head and [low-rank adapters](models.md#low-rank-adapters-lora) on a transformer's attention."""
    freeze_batch_norm: Annotated[bool, IfSet] = False
    """Keep BatchNorm's statistics as they are in the starting model, and use them in training too. It is the default
    for fine-tuning with AdamW at the default learning rate."""
    mixed_precision: bool = True
    """Train in 16 bits on CUDA, and on processors that have bfloat16. Weights and evaluation stay float32, and so
    do volumes on a processor."""
    compression: Annotated[Compression | None, IfSet] = None
    """Send each update as `float16`, or as `int8` with error feedback. With either, the hub sends each round's model as
    `float16`. By default both are float32."""
    personalize: Literal["none", "batchnorm", "head"] = "none"
    """Personalised training: each site keeps its own `batchnorm` layers, or its own `head`."""
    trainer: Annotated[str | None, IfSet] = None
    """[Your own training loop](../how-to/bring-your-own-code.md), or a Flower client: an installed trainer's name, or
    `FILE.py:NAME`."""
    transform: Annotated[OwnCode | None, IfSet] = None
    """[Your own augmentation](../how-to/bring-your-own-code.md#transforms), after fedcore's."""
    criterion: Annotated[OwnCode | None, IfSet] = None
    """[Your own loss](../how-to/bring-your-own-code.md#a-loss), in place of `loss`."""
    strategy: str = "fedavg"
    """`fedavg`, `fedprox`, `fedavgm`, `fedadam`, `fedbuff`, `scaffold`, `median`, `trimmed-mean`, `krum`, or
    `plugin:NAME` for [your own](../how-to/add-a-strategy.md)."""
    strategy_settings: Annotated[dict[str, Any] | None, IfSet, WithJsonSchema({"title": "Settings"})] = None
    """For a strategy of your own: the values of its fields."""
    proximal_mu: float = Field(0.01, ge=0)
    """For `fedprox`: how strongly a site is pulled back to the global model."""
    server_learning_rate: float = Field(1.0, gt=0)
    """For `fedavgm`, `fedbuff` and `fedadam`, whose default is 0.01: the size of the hub's step."""
    server_momentum: float = Field(0.9, ge=0, lt=1)
    """For `fedavgm`, and β₁ for `fedadam`."""
    faulty_sites: Count = 1
    """For `median`, `trimmed-mean` and `krum`: how many sites may be Byzantine, and send any update at all."""
    buffer_size: Count | None = None
    """For `fedbuff`: the updates in a flush. By default, half of the sampled sites."""
    staleness_cap: int = Field(20, ge=0, le=1000)
    """For `fedbuff`: how many flushes an update may lag behind and still count."""

    @property
    def built_in_needs(self) -> Needs:
        """The strategy's needs, as far as they are known without importing it."""
        return BUILT_IN_NEEDS.get(self.strategy, Needs())

    @property
    def needs(self) -> Needs:
        """The strategy's needs. One that is not installed here has none, and cannot run here either."""
        if self.strategy in BUILT_IN_NEEDS:
            return self.built_in_needs
        installed = entry_points(group=STRATEGIES, name=self.strategy.removeprefix(PLUGIN))
        return next((Needs(getattr(entry.load(), "needs", ())) for entry in installed), Needs())

    @property
    def trains_backbone(self) -> bool:
        """Whether the backbone's own weights change."""
        return not (self.freeze_backbone or self.lora)

    @property
    def has_own_trainer(self) -> bool:
        return self.trainer not in (None, "default")

    @property
    def own_code(self) -> dict[str, str]:
        """The fields that name the user's code, in a file or in a package."""
        return {field: value for field in OWN_CODE if (value := getattr(self, field)) not in (None, "default")}

    def conflicts_with(self, needs: Needs) -> Iterator[ConflictError]:
        """The fields of this section that a strategy with these needs rules out."""
        name = self.strategy
        if "asynchrony" in needs and self.personalize != "none":
            yield ConflictError("personalize", f"needs rounds that end together. Choose a strategy other than {name}.")
        if "asynchrony" in needs and self.compression == "int8":
            yield ConflictError("compression", f"cannot be int8, as {name} has no error feedback. Use float16.")
        if {"asynchrony", "site state"} <= needs:
            yield ConflictError("strategy", f"is {name}, whose state at the sites needs rounds that end together.")
        if "exact updates" in needs and self.compression:
            yield ConflictError("compression", f"rounds the updates, and {name} needs them exact. Remove it.")

    @field_validator("strategy")
    @classmethod
    def _names_a_strategy(cls, name: str) -> str:
        """Another package's strategy gets the prefix, so that the Experiment is valid where that package is absent."""
        if name in BUILT_IN_NEEDS or name.removeprefix(PLUGIN) not in (name, "", *BUILT_IN_NEEDS):
            return name
        if name not in (installed := entry_points(group=STRATEGIES)).names:
            raise ValueError(f'cannot be "{name}". {suggestion(name, sorted(installed.names))}')
        return name if installed[name].module.startswith("fedcore.") else PLUGIN + name

    @model_validator(mode="before")
    @classmethod
    def _with_the_strategys_defaults(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("strategy") == "fedadam" and "server_learning_rate" not in given:
            return {"serverLearningRate": ADAM_STEP, **given}
        return given

    @model_validator(mode="after")
    def _has_nothing_that_would_be_ignored(self) -> Self:
        for strategies, *names in [
            (("fedprox",), "proximal_mu"),
            (("fedavgm", "fedadam", "fedbuff"), "server_learning_rate"),
            (("fedavgm", "fedadam"), "server_momentum"),
            (ROBUST, "faulty_sites"),
            (("fedbuff",), "buffer_size", "staleness_cap"),
        ]:
            condition = '" or "'.join(f"strategy: {name}" for name in strategies)
            self.refuse_unless(self.strategy in strategies, condition, *map(str, names))
        self.refuse_unless(self.strategy not in BUILT_IN_NEEDS, f"strategy: {PLUGIN}NAME", "strategy_settings")
        for name in ("loss", "class_weights", "logit_adjustment", "label_smoothing") if self.criterion else ():
            if getattr(self, name) not in (False, type(self).model_fields[name].default):
                raise ConflictError(to_camel(name), "is for fedcore's own loss, which criterion replaces. Remove one.")
        if (self.trainer or "").endswith(".py"):
            raise ConflictError(
                "trainer", f'must also name a function or class in that file, as in "{self.trainer}:train".'
            )
        self.refuse_unless(self.optimizer == "sgd", "optimizer: sgd", "momentum")
        overrides = self.overrides or []
        self.refuse_unless("focal" in (self.loss, *(entry.loss for entry in overrides)), "loss: focal", "focal_gamma")
        if late := [entry.from_round for entry in overrides if entry.from_round > self.rounds]:
            raise ConflictError(
                "overrides", f"starts at round {late[0]}, but there are {self.rounds}. Remove that one."
            )
        for conflict in self.conflicts_with(self.built_in_needs):
            raise conflict
        if self.logit_adjustment and self.class_weights:
            raise ConflictError("classWeights", "would balance the classes again after logitAdjustment. Remove one.")
        if self.personalize == "batchnorm" and self.freeze_batch_norm:
            raise ConflictError("personalize", "cannot be batchnorm with freezeBatchNorm. Choose head.")
        if self.personalize == "batchnorm" and not self.trains_backbone:
            raise ConflictError("personalize", "cannot be batchnorm in a frozen backbone. Choose head.")
        if self.lora and self.freeze_backbone:
            raise ConflictError("freezeBackbone", "would freeze the adapters of train.lora too. Remove one of the two.")
        return self
