import shutil

import pandas as pd
import pytest

from fungiclef.errors import UserError
from support import get_warnings, run_command


def test_check_reports_all_problems_at_once(data_copy, caplog):
    train_table = pd.read_csv(data_copy / "DF20-train_metadata.csv")
    first_train_row = train_table.iloc[0]
    val_path = data_copy / "DF20-val_metadata.csv"
    val_table = pd.read_csv(val_path)
    val_table.loc[0, "gbifID"] = first_train_row["gbifID"]
    val_table.loc[0, "class_id"] = (first_train_row["class_id"] + 1) % 6
    val_table.loc[0, "Habitat"] = "moon"
    val_table.to_csv(val_path, index=False)
    (data_copy / "DF20" / first_train_row["image_path"]).write_text("<html>")
    shutil.rmtree(data_copy / "DF21")

    with pytest.raises(UserError, match="test"):
        run_command("check", data_copy)
    assert first_train_row["image_path"] in "\n".join(get_warnings(caplog))
    for keyword in ("leak", "conflicting", "unseen", "6 classes"):
        assert keyword in caplog.text
