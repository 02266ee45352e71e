"""Open-set, long-tailed species classification: from images to a FungiCLEF submission. See docs/python.md.

Each public name is imported on first access, so `import fungiclef` is instant and does not load torch.

Example:
    >>> import fungiclef
    >>> run = fungiclef.train("probe_convnext_base", data="DATA", out="runs/probe")
    >>> fungiclef.load(run).predict(["a.jpg", "b.jpg"])
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fungiclef.api.decide import decide
    from fungiclef.api.ensemble import ensemble
    from fungiclef.api.evaluate import evaluate
    from fungiclef.api.import_scores import import_scores
    from fungiclef.api.predict import Predictor, load
    from fungiclef.api.runs import Run, leaderboard
    from fungiclef.api.split import split
    from fungiclef.api.train import sweep, train
    from fungiclef.errors import Paused, UserError
    from fungiclef.evaluation.answers import Answers
    from fungiclef.models.classifier import Classifier, MapClassifier
    from fungiclef.models.heads import LinearHead
    from fungiclef.models.methods import register_method
    from fungiclef.pipeline.runner import run_recipe
    from fungiclef.scores import Scores
    from fungiclef.training.losses import register_loss

__all__ = [
    "Answers",
    "Classifier",
    "LinearHead",
    "MapClassifier",
    "Paused",
    "Predictor",
    "Run",
    "Scores",
    "UserError",
    "decide",
    "ensemble",
    "evaluate",
    "import_scores",
    "leaderboard",
    "load",
    "register_loss",
    "register_method",
    "run_recipe",
    "split",
    "sweep",
    "train",
]

_MODULE_BY_NAME = {
    "Answers": "evaluation.answers",
    "Classifier": "models.classifier",
    "LinearHead": "models.heads",
    "MapClassifier": "models.classifier",
    "Paused": "errors",
    "Predictor": "api.predict",
    "Run": "api.runs",
    "Scores": "scores",
    "UserError": "errors",
    "decide": "api.decide",
    "ensemble": "api.ensemble",
    "evaluate": "api.evaluate",
    "import_scores": "api.import_scores",
    "leaderboard": "api.runs",
    "load": "api.predict",
    "register_loss": "training.losses",
    "register_method": "models.methods",
    "run_recipe": "pipeline.runner",
    "split": "api.split",
    "sweep": "api.train",
    "train": "api.train",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'fungiclef' has no attribute '{name}'")
    return getattr(import_module(f"fungiclef.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
