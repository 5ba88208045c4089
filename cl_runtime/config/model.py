"""The complete config of one model."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from cl_runtime.config.base import ConfigSection, Location
from cl_runtime.config.sections.budget import BudgetConfig, SegmentConfig, make_segment_name
from cl_runtime.config.sections.data import DataConfig, LabelConfig
from cl_runtime.config.sections.encoder import apply_payload_defaults
from cl_runtime.config.sections.features import FeaturesConfig
from cl_runtime.config.sections.feedback import FeedbackConfig
from cl_runtime.config.sections.gate import GateConfig, GuardsConfig, RolloutConfig
from cl_runtime.config.sections.learning import NetworkConfig, TrainingConfig
from cl_runtime.config.sections.serving import ServingConfig
from cl_runtime.config.sections.triggers import RetrainConfig, TriggersConfig, TuneConfig
from cl_runtime.config.sections.workers import WorkersConfig


class ModelConfig(ConfigSection):
    """The contents of one model's config file."""

    name: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,99}$")
    store: Location = Field(default="cl-store", validate_default=True)
    """A directory or s3:// prefix. Several models can share one."""
    mlflow: str | bool = True
    """A tracking URI; true for SQLite inside the store; false for none."""
    retention: Literal["keep", "none"] = "keep"
    """`none` deletes a row from the store once its round commits and its window has closed."""
    archive: Location | None = None
    """A directory or s3:// prefix that receives the stream's records as Parquet shards."""
    data: DataConfig
    label: LabelConfig
    features: FeaturesConfig
    model: NetworkConfig = NetworkConfig()
    training: TrainingConfig = TrainingConfig()
    triggers: TriggersConfig = TriggersConfig()
    retrain: RetrainConfig | None = None
    tune: TuneConfig = TuneConfig()
    workers: WorkersConfig = WorkersConfig()
    gate: GateConfig = GateConfig()
    guards: GuardsConfig = GuardsConfig()
    rollout: RolloutConfig = RolloutConfig()
    feedback: FeedbackConfig = FeedbackConfig()
    serving: ServingConfig = ServingConfig()
    budget: BudgetConfig = BudgetConfig()
    segment: SegmentConfig | None = None
    former_features: tuple[FeaturesConfig, ...] = ()
    """Set by the runtime: the `features` sections of older versions, oldest first."""

    @property
    def uses_ingestion(self) -> bool:
        """Whether rows pass through the label join or live features before they are trained."""
        return self.data.stream is None or bool(self.features.live or self.archive or self.segment)

    @property
    def is_segment_fallback(self) -> bool:
        """Whether this is the fallback model of a `segment` section."""
        return self.segment is not None and self.segment.part is None

    @property
    def fallback_name(self) -> str | None:
        """For a segment's model, the name of the fallback model, which supplies its rows."""
        return self.segment.part[0] if self.segment and self.segment.part else None

    def make_segment_config(self, value: str, history: bool = True) -> "ModelConfig":
        """The config of the model for one value of `segment.by`."""
        assert self.segment is not None
        stream = self.data.stream or f"served://{self.name}"
        data = {"stream": stream, "history": self.data.history if history else None}
        changes = {
            "name": make_segment_name(self.name, value),
            "archive": None,
            "feedback": FeedbackConfig(censored=self.feedback.censored),
            "data": self.data.model_copy(update=data),
            "segment": self.segment.model_copy(update={"part": (self.name, value)}),
        }
        return self.model_copy(update=changes)

    @property
    def stateless(self) -> bool:
        """Whether every training is a retrain from scratch."""
        return self.retrain is not None and self.retrain.schedule is None

    @property
    def initial_features(self) -> FeaturesConfig:
        """The oldest `features` section, which fixes the layout of live features."""
        return (*self.former_features, self.features)[0]

    def inherit_former_features(self, stored: "ModelConfig | None") -> "ModelConfig":
        """This config, with `former_features` covering all versions trained under `stored`."""
        if stored is None:
            return self
        former = stored.former_features
        if stored.features not in (*former, self.features):
            former = (*former, stored.features)
        same = former == self.former_features
        return self if same else self.model_copy(update={"former_features": former})

    @property
    def has_dedicated_deployment(self) -> bool:
        """Whether its versions run in a dedicated deployment instead of the shared replicas."""
        return bool(self.model.custom or self.model.encoder)

    @property
    def retains_rows(self) -> bool:
        return self.retention == "keep"

    @model_validator(mode="before")
    @classmethod
    def _apply_replay_default(cls, content: Any) -> Any:
        """With `retention: none`, `training.replay` defaults to 0. Validation rejects others."""
        if isinstance(content, dict) and content.get("retention") == "none":
            training = content.get("training", {})
            if isinstance(training, TrainingConfig):
                training = training.model_dump(exclude_unset=True)
            if isinstance(training, dict):
                return content | {"training": {"replay": 0} | training}
        return content

    @model_validator(mode="before")
    @classmethod
    def _apply_payload_defaults(cls, content: Any) -> Any:
        return apply_payload_defaults(content) if isinstance(content, dict) else content

    @model_validator(mode="after")
    def _validate_network(self) -> Self:
        features, network = self.features, self.model
        if (features.images or features.binary) and not network.custom:
            raise ValueError("features.images and features.binary need model.custom")
        if bool(network.encoder) != bool(features.text and not network.custom):
            raise ValueError("model.encoder is for features.text, without model.custom")
        if self.serving.gpus and not self.has_dedicated_deployment:
            raise ValueError("serving.gpus is for model.custom or model.encoder")
        return self

    @model_validator(mode="after")
    def _validate_ingestion(self) -> Self:
        retention_settings: dict[str, object] = {
            "training.replay": self.training.replay,
            "archive": self.archive,
        }
        retention_settings |= {"retrain": self.retrain and self.retrain.window}
        retention_settings |= {"segment": self.segment and self.segment.by}
        for key, value in (retention_settings | {"feedback.log": self.feedback.log}).items():
            if value and not self.retains_rows:
                raise ValueError(f"{key} needs kept rows, which `retention: none` rules out")
        if self.archive and not self.data.stream:
            raise ValueError("archive keeps the records of data.stream, which is not set")
        if self.archive and self.archive == self.data.stream:
            raise ValueError("archive must differ from data.stream")
        self.feedback.validate_with_stream(self.data.stream)
        return self

    @model_validator(mode="after")
    def _validate_retrain(self) -> Self:
        if self.stateless and self.triggers.continuous:
            raise ValueError("retrain needs a schedule, or a trigger under `triggers`")
        return self

    @model_validator(mode="after")
    def _validate_live_features(self) -> Self:
        if (
            self.features.live
            and any(self.features.live.duration_mask)
            and not self.data.event_time
        ):
            raise ValueError(
                "features.live.half_lives: durations need data.event_time; plain numbers count rows"
            )
        return self

    @model_validator(mode="after")
    def _validate_no_label_leakage(self) -> Self:
        for column in (self.label.column, self.data.label_time):
            if column in self.features.columns or (self.segment and column == self.segment.by):
                raise ValueError(
                    f"{column!r} is unknown at prediction time: it cannot be a feature"
                )
        return self
