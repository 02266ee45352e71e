import pandas as pd

from fungiclef.training.datasets import TrainingSplits
from support import create_tiny_config, run_command


def test_pseudo_labeled_rows_are_never_validated_on(trained_run_pair, checked_dataset, tmp_path):
    labels_path = tmp_path / "pseudo.csv"
    scores_path = trained_run_pair[0] / "test.npz"
    run_command("postprocess", scores_path, "--out", tmp_path / "submission.csv", "--pseudo-labels", labels_path)
    pseudo_labeled_ids = set(pd.read_csv(labels_path)["image_path"])
    assert pseudo_labeled_ids

    for split_override in ("data.fold=null", "data.fold=1", "data.train_on_val=true"):
        config = create_tiny_config(f"data.pseudo_labels={labels_path}", split_override)
        splits = TrainingSplits.from_config(config, checked_dataset)
        assert pseudo_labeled_ids <= set(splits.train["image_id"])
        assert pseudo_labeled_ids.isdisjoint(splits.validation["image_id"])
        assert set(splits.train["observation"]).isdisjoint(splits.validation["observation"])
