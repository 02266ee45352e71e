"""The recipe schema: which models to train, and how their scores become a submission."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field

from fungiclef.api.decide_options import DecideOptions
from fungiclef.api.train import resolve_config
from fungiclef.config.loading import CONFIG_DIRECTORY, Overrides, find_config_file, load_config, parse_overrides
from fungiclef.config.schema import Config, Fraction, StrictModel
from fungiclef.errors import UserError

_RECIPE_PREFIX = "recipe."


class ModelEntry(StrictModel):
    """One item of a recipe's `models`."""

    config: str
    """A YAML file, or the name of a built-in config."""
    set: list[str] = []
    """Overrides, in the syntax of train.py."""
    name: str | None = Field(default=None, pattern=r"^\w[\w.-]*$")
    """The name of the run directory. Default: the config's name."""
    cv: bool | None = None
    """Cross-validate this model. Default: the recipe's `cv`."""
    weight: float = Field(default=1, gt=0)
    """The ensemble weight under a rule-based decision. A fitted decision fits the weights."""
    min_photos: int = 0
    """Run only on data with at least this many labeled images."""
    max_photos: int | None = None
    """Run only on data with fewer labeled images than this."""

    def accepts_image_count(self, labeled_image_count: int) -> bool:
        if self.max_photos and labeled_image_count >= self.max_photos:
            return False
        return labeled_image_count >= self.min_photos


class SecondRound(StrictModel):
    """Continue training each model on train, val and the pseudo-labeled test images."""

    set: list[str] = []
    """Overrides for the second round."""
    pseudo_share: Fraction = 0.5
    """The fraction of test observations to pseudo-label."""
    balanced: bool = False
    """Select that fraction within each class."""


class Recipe(StrictModel):
    """The contents of a recipe file."""

    models: list[ModelEntry] = Field(min_length=1)
    set: list[str] = []
    """Overrides for every model."""
    seeds: list[int] = []
    """Train each model once per seed."""
    cv: bool = False
    """Cross-validate every model."""
    tta: str | None = None
    """The test-time augmentation level of every model."""
    second_round: SecondRound | None = None
    decision: Literal["fitted", "winner", "entropy"] = "fitted"
    """Fit the decision on validation scores, or use the rules of the 2022 or the 2023 winner."""
    postprocess: DecideOptions = DecideOptions()
    """Options of postprocess.py."""


@dataclass(frozen=True)
class PlannedRun:
    """One training run of a recipe: a model entry with a specific seed and round."""

    name: str
    config_file: str
    overrides: dict[str, Any]
    entry: ModelEntry

    @cached_property
    def config(self) -> Config:
        return resolve_config(self.config_file, self.overrides)

    @property
    def is_probe(self) -> bool:
        return bool(self.config.probe.heads)

    def with_overrides(self, overrides: dict[str, Any]) -> Self:
        return replace(self, overrides=self.overrides | overrides)


def load_recipe(name: str | Path, overrides: Overrides = ()) -> tuple[Recipe, list[PlannedRun]]:
    """Load a recipe, and expand its models and seeds into first-round runs.

    Args:
        name: A YAML file, or the name of a built-in recipe.
        overrides: Keys that start with `recipe.` modify the recipe. The others apply to every model, and take
            precedence over the recipe's settings.

    Raises:
        UserError: If the recipe is invalid, two runs have the same name, or the runs read different data.
    """
    path = find_config_file(name, CONFIG_DIRECTORY / "recipes")
    recipe_overrides = {}
    model_overrides = {}
    for key, value in parse_overrides(overrides).items():
        if key.startswith(_RECIPE_PREFIX):
            recipe_overrides[key.removeprefix(_RECIPE_PREFIX)] = value
        else:
            model_overrides[key] = value

    recipe = load_config(Recipe, path, recipe_overrides)
    runs = [
        run.with_overrides(model_overrides)
        for entry in recipe.models
        for run in _expand_entry(entry, recipe, path.parent)
    ]
    if len({run.name for run in runs}) < len(runs):
        raise UserError(f"{path}: two models have the same name. Give each a unique `name:`.")
    _validate_data_overrides(recipe, runs, path)
    return recipe, runs


def _expand_entry(entry: ModelEntry, recipe: Recipe, recipe_directory: Path) -> list[PlannedRun]:
    """Return one run per seed."""
    local_config = recipe_directory / entry.config
    config_file = str(local_config) if local_config.is_file() else entry.config
    overrides = parse_overrides([*recipe.set, *entry.set])
    is_cross_validated = recipe.cv if entry.cv is None else entry.cv
    if is_cross_validated:
        overrides |= {"data.cv": True, "data.fold": None}
    if recipe.tta:
        overrides["infer.tta"] = recipe.tta

    name = entry.name or Path(config_file).stem
    if not recipe.seeds:
        return [PlannedRun(name, config_file, overrides, entry)]
    return [
        PlannedRun(f"{name}-seed{seed}", config_file, overrides | {"train.seed": seed}, entry)
        for seed in dict.fromkeys(recipe.seeds)
    ]


def _validate_data_overrides(recipe: Recipe, runs: list[PlannedRun], path: Path) -> None:
    expected = runs[0].config.data.overrides
    second_round_overrides = parse_overrides(recipe.second_round.set) if recipe.second_round else {}
    for run in [*runs, runs[0].with_overrides(second_round_overrides)]:
        if run.config.data.overrides != expected:
            raise UserError(
                f"{path}: all models and rounds of a recipe read the same data, but data.overrides is both "
                f"{expected} and {run.config.data.overrides} (in {run.name}). Set it in the recipe's top-level "
                "`set`, or train these models with train.py."
            )
