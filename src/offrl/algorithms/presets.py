"""Checked settings, each of which may differ by preset and by the kind of data."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from offrl.runtime.errors import OffrlError, invalid_values, unknown_name

PRESETS = ("fast", "paper")
OTHER_WORDS = {
    "steps": "n_steps num_steps max_steps max_timesteps update_steps total_timesteps iterations",
    "discount": "gamma discount_factor",
    "target_rate": "tau polyak soft_target_update_rate target_update_rate",
    "target_period": "target_update_interval",
    "learning_rate actor_rate critic_rate": "lr learning_rate",
    "actor_rate": "actor_learning_rate actor_lr policy_lr",
    "critic_rate": "critic_learning_rate critic_lr qf_lr vf_lr",
    "hidden actor_hidden critic_hidden": "hidden hidden_dim hidden_dims hidden_sizes hidden_units",
    "actor_hidden": "actor_encoder_factory actor_hidden_dims",
    "critic_hidden": "critic_encoder_factory critic_hidden_dims value_hidden_dims",
    "reward_scaling return_scale": "reward_scaler normalize_reward reward_scale",
    "expectile": "iql_tau tau",
    "inverse_temperature": "beta weight_temp temperature alpha",
    "penalty_weight": "alpha cql_alpha conservative_weight min_q_weight",
    "action_samples": "n_action_samples cql_n_actions num_random",
    "lagrange": "alpha_learning_rate cql_lagrange with_lagrange",
    "target_gap": "alpha_threshold cql_target_action_gap",
    "best_backup": "max_q_backup cql_max_target_backup",
    "q_weight distillation_weight": "alpha",
    "temperature": "lam lambda awac_lambda",
    "critics": "num_critics n_critics",
    "diversity_weight": "eta",
    "online_penalty_weight": "cql_alpha_online",
    "relative_q": "normalize_q_loss",
    "target_noise": "policy_noise target_smoothing_sigma",
    "actor_cloning": "actor_beta actor_bc_coef",
    "critic_cloning": "critic_beta critic_bc_coef",
    "trace_decay": "lambda lam td_lambda",
    "fraction": "frac top_fraction",
    "context": "context_size context_length seq_len k",
    "blocks": "num_layers n_layer n_layers",
    "heads": "num_heads n_head n_heads",
    "width": "embedding_dim embed_dim hidden_size d_model encoder_factory",
    "warmup": "warmup_steps",
    "gradient_norm": "clip_grad clip_grad_norm max_grad_norm",
    "optimiser_kind": "optimizer optimiser optim_factory",
}
"""Our settings, and what papers, d3rlpy and CORL call them."""


def by_preset(paper: Any, **cases: Any) -> Any:
    """A setting's published value, and its values in cases such as `fast` or `paper_frames`.

    A case holds if each of its words is the preset or a trait of the data. Of those that hold, the
    one with most words counts, and then the last. The traits are `discrete`, `frames`, `maze`, and
    `logs` for data that names no environment.
    """
    return Field(paper, json_schema_extra=cases)


class Settings(BaseModel):
    """Checked, hashable settings. Fields default to the published values, the `paper` preset."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,  # most of the methods that are imported are never configured
    )

    fast: ClassVar[Mapping[str, Any]] = {}
    """The settings in which the `fast` preset differs, for a method that needs no other cases."""
    presets: ClassVar[Mapping[str, Any]] = {}
    """`by_preset` for settings that are inherited, so that none is declared twice."""

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        # Or else a class made in a function takes all of that one's variables to the workers.
        cls.__pydantic_parent_namespace__ = None

    @classmethod
    def cases(cls) -> dict[str, dict[str, Any]]:
        """For each setting, its value in each case. The empty case is the published value."""
        found = {}
        for name, field in {**cls.model_fields, **cls.presets}.items():
            published = {} if field.is_required() else {"": field.default}
            fast = {"fast": cls.fast[name]} if name in cls.fast else {}
            found[name] = published | dict(field.json_schema_extra or {}) | fast
        return found

    @classmethod
    def configured(
        cls,
        name: str,
        preset: str,
        settings: Mapping[str, Any] | None,
        steps: int | None = None,
        traits: Collection[str] = (),
    ) -> Self:
        if preset not in PRESETS:
            raise unknown_name("preset", preset, PRESETS)
        chosen = dict(settings or {})
        if steps is not None and str(chosen.setdefault("steps", steps)) != str(steps):
            raise OffrlError(f"steps is given twice: {steps} and {chosen['steps']}.")
        for word in chosen.keys() - cls.model_fields.keys():
            if ours := cls._called(str(word).lower()):
                raise OffrlError(f"Unknown {name} setting {word!r}. offrl calls it {ours}.")
        values = dict(cls.fast if preset == "fast" else {})  # so that a misspelt key is refused
        for key, cases in cls.cases().items():
            for case in sorted(cases, key=lambda case: case.count("_")):
                if set(case.split("_")) <= {"", preset, *traits}:
                    values[key] = cases[case]
        try:
            return cls.model_validate(values | chosen, context=chosen)
        except ValidationError as error:
            raise invalid_values(f"{name} setting", error, cls.model_fields) from None

    @classmethod
    def _called(cls, word: str) -> str:
        meant = (
            key
            for keys, words in OTHER_WORDS.items()
            if word in words.split()
            for key in keys.split()
        )
        return " or ".join(repr(key) for key in meant if key in cls.model_fields)
