"""The files of a training run. Importing this module loads neither torch nor pandas."""

import json
import logging
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from fungiclef.config.schema import Config
from fungiclef.errors import UserError, format_items
from fungiclef.io import write_text
from fungiclef.provenance import flatten_config, get_code_version
from fungiclef.scores import TEST_SCORES_FILE, VALIDATION_SCORES_FILE

if TYPE_CHECKING:
    import pandas as pd

logger = logging.getLogger(__name__)

RECORD_FILE = "run.json"
# A run is bound to the contents at these paths, through its input digests, so that the files may move.
_PATH_SETTINGS = ("model.init", "model.weights", "data.pseudo_labels", "data.extra", "data.corrected", "data.overrides")

type InputDigests = dict[str, str | None]
"""A digest of each input that a run's result depends on, apart from its config. The keys are stored in run.json."""


class RunDirectory(os.PathLike[str]):
    """The output directory of a training run. It can be passed wherever a path is accepted."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._timer_start = time.monotonic()

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.path)!r})"

    @property
    def checkpoint_path(self) -> Path:
        return self.path / "model.safetensors"

    @property
    def validation_scores_path(self) -> Path:
        return self.path / VALIDATION_SCORES_FILE

    @property
    def test_scores_path(self) -> Path:
        return self.path / TEST_SCORES_FILE

    @property
    def resume_path(self) -> Path:
        """The trainer's state. It exists only while the run is unfinished."""
        return self.path / "resume.safetensors"

    @property
    def record_path(self) -> Path:
        return self.path / RECORD_FILE

    @property
    def config_path(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics_path(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def step_events_path(self) -> Path:
        """The directory of the per-step TensorBoard events. Those of the epochs are rewritten, so they are apart."""
        return self.path / "steps"

    @property
    def model_args_path(self) -> Path:
        """The backbone arguments that the run started with."""
        return self.path / "backbone.json"

    def get_fold_path(self, fold: int) -> Path:
        """Return the run directory of one fold of a cross-validated run."""
        return self.path / f"fold{fold}"

    def read_record(self) -> dict[str, Any]:
        """Read run.json: `settings`, `inputs`, `finished`, `minutes` and `code`."""
        try:
            return json.loads(self.record_path.read_bytes())
        except ValueError as error:
            raise UserError(
                f"{self.record_path} is not valid JSON ({error}). Restore it, or train into a different --out."
            ) from None

    def write_record(self, record: dict[str, Any]) -> None:
        write_text(self.record_path, json.dumps(record, indent=1))

    def read_config(self) -> dict[str, Any]:
        """Read the config by section, without `runtime`. It is empty for an imported run."""
        if not self.config_path.is_file():
            return {}
        config = yaml.safe_load(self.config_path.read_bytes())
        return {section: values for section, values in config.items() if section != "runtime"}

    def read_metrics(self) -> "pd.DataFrame":
        """Read metrics.csv, which has one row per epoch."""
        import pandas as pd

        return pd.read_csv(self.metrics_path)

    def write_metrics(self, history: list[dict[str, float]]) -> None:
        """Rewrite metrics.csv and the TensorBoard log in full, so that resuming never duplicates an epoch."""
        import pandas as pd
        from tensorboardX import SummaryWriter  # slow to import

        write_text(self.metrics_path, pd.DataFrame(history).to_csv(index=False, float_format="%.6g"))
        for event_file in self.path.glob("events.out.tfevents.*fungiclef"):
            event_file.unlink()
        with SummaryWriter(str(self.path), filename_suffix=".fungiclef", comet_config={"disabled": True}) as writer:
            for row in history:
                for name in row.keys() - {"epoch"}:
                    writer.add_scalar(name, row[name], int(row["epoch"]))

    def claim(self, config: Config, input_digests: InputDigests) -> bool:
        """Bind the directory to `config` and `input_digests`, and return True if its run has already finished.

        Raises:
            UserError: If the directory contains weights that were trained with different settings or inputs.
        """
        code_version = get_code_version()
        record: dict[str, Any] = {"finished": False, "minutes": 0}
        if self._contains_weights():
            record = self.read_record()
            self._check_record_matches(record, config, input_digests)
            record["finished"] = record["finished"] and self.checkpoint_path.exists()
            if record.get("code") and record["code"] != code_version:
                logger.warning("%s was trained at commit %s, but this is %s.", self, record["code"], code_version)
        if not record["finished"]:
            record["code"] = code_version
        record["settings"] = flatten_config(config.model_dump(exclude={"runtime"}))
        record["inputs"] = input_digests
        self.write_record(record)
        write_text(self.config_path, yaml.safe_dump(config.model_dump(), sort_keys=False))
        return bool(record["finished"])

    def record_elapsed_time(self) -> None:
        """Add the time since the previous call to `minutes`, which accumulates when a run is resumed."""
        record = self.read_record()
        now = time.monotonic()
        record["minutes"] = record.get("minutes", 0) + (now - self._timer_start) / 60
        self.write_record(record)
        self._timer_start = now

    def mark_finished(self) -> None:
        self.write_record(self.read_record() | {"finished": True})
        self.resume_path.unlink(missing_ok=True)

    def _contains_weights(self) -> bool:
        return self.checkpoint_path.exists() or self.resume_path.exists() or any(self.path.glob("fold*/*.safetensors"))

    def _check_record_matches(self, record: dict[str, Any], config: Config, input_digests: InputDigests) -> None:
        recorded_settings = flatten_config(Config().model_dump()) | record["settings"]
        differences = [
            f"{key} was {recorded_settings[key]}"
            for key, value in get_run_settings(config).items()
            if recorded_settings[key] != value
        ]
        if differences:
            raise UserError(
                f"{self} contains a run with different settings ({format_items(differences)}). Use a different --out."
            )
        for name, recorded_digest in record.get("inputs", {}).items():
            if input_digests.get(name) != recorded_digest:
                raise UserError(f"{self} contains a run with different inputs ({name}). Use a different --out.")


def get_run_settings(config: Config) -> dict[str, Any]:
    """Return the flattened settings that identify a run: all except `runtime` and the paths of its inputs."""
    settings = flatten_config(config.model_dump(mode="json", exclude={"runtime"}))
    return {key: value for key, value in settings.items() if key not in _PATH_SETTINGS}
