import shutil
from dataclasses import replace

import pandas as pd
import pytest

from fungiclef.class_index import UNKNOWN
from fungiclef.errors import UserError
from fungiclef.inference.classify_output import SAFETY_WARNING, format_classification, write_classification
from inference_support import classify_source, replace_model_fields, save_white_image
from support import run_command, write_file


def test_command_prints_species_probabilities_and_the_safety_warning(trained_run, test_table, capsys):
    run_command("infer", "--ckpt", trained_run, test_table["path"][0], "--top", 7)
    observation_id, *candidate_lines, last_line = capsys.readouterr().out.splitlines()
    assert observation_id == test_table["path"][0]
    assert last_line == SAFETY_WARNING
    candidate_lines = [line for line in candidate_lines if "%  " in line]
    assert sum("Synthetica" in line for line in candidate_lines) >= 5
    percentages = [line.partition("%")[0].strip() for line in candidate_lines]
    assert 90 < sum(float(percentage) for percentage in percentages if percentage != "<0.1") < 100.4


def test_command_writes_a_table_and_reports_skipped_files(trained_run, validation_table, tmp_path, capsys):
    directory = tmp_path / "new"
    save_white_image(directory / "blank" / "white.jpg")
    write_file(directory / "blank" / "raw.CR2", "")
    (directory / "fungus").mkdir()
    for path in validation_table["path"][validation_table.duplicated("observation", keep=False)][:2]:
        shutil.copy(path, directory / "fungus")

    run_command("infer", "--ckpt", trained_run, directory, "--per-folder", "--out", tmp_path / "names.csv")
    table = pd.read_csv(tmp_path / "names.csv")
    assert table.columns[:5].tolist() == ["observation_id", "class_id", "species", "probability", "unknown_probability"]
    assert table["photos"].tolist() == [1, 2]
    assert (table["class_id"] == UNKNOWN).tolist() == [True, False]
    output = capsys.readouterr().out
    for expected in ("2 observations", "1 unknown", "raw.CR2", SAFETY_WARNING):
        assert expected in output


def test_observation_ids_are_escaped(checkpoint, validation_table, tmp_path):
    source = pd.DataFrame({"path": validation_table["path"][:2], "observation": ["=1+1", "<script>alert(1)</script>"]})
    result = classify_source(checkpoint, source)
    write_classification(result, tmp_path / "names.csv")
    write_classification(result, tmp_path / "names.html")
    assert pd.read_csv(tmp_path / "names.csv")["observation_id"][0] == "'=1+1"
    page = (tmp_path / "names.html").read_text()
    assert "<script>alert" not in page
    assert "&lt;script&gt;alert" in page


def test_fallback_taxon_is_shown_with_its_poisonous_species(checkpoint, model, validation_table, tmp_path, monkeypatch):
    monkeypatch.setattr("fungiclef.inference.probabilities.UNVALIDATED_MAX_PROBABILITY", 0.3)
    taxonomy = {"genus": ["=<b>Genus"] * len(model.classes)}
    classes = replace(model.classes, taxonomy=taxonomy, poisonous=[True] + [False] * (len(model.classes) - 1))
    uncertain_checkpoint = replace_model_fields(checkpoint, classes=classes, reference={})
    result = classify_source(uncertain_checkpoint, validation_table["path"][0], top_k=1)
    write_classification(result, tmp_path / "names.csv")
    write_classification(result, tmp_path / "names.html")

    row = pd.read_csv(tmp_path / "names.csv").iloc[0]
    assert (row["taxon"], row["taxon_rank"], row["taxon_poisonous_species"]) == (
        "'=<b>Genus",
        "genus",
        classes.names[0],
    )
    assert row["probability"] < 0.5 < row["taxon_probability"] < 1
    assert any("=<b>Genus" in line and classes.names[0] in line for line in format_classification(result).splitlines())
    page = (tmp_path / "names.html").read_text()
    assert "<b>Genus" not in page
    assert any("&lt;b&gt;Genus" in line and classes.names[0] in line for line in page.splitlines())


@pytest.mark.parametrize(
    ("name", "content"),
    [("train.csv", "path,species\na.jpg,A a\n"), ("sub.csv", "observation_id,class_id\n1,2\n"), ("a.html", "<p>text")],
)
def test_result_never_overwrites_another_kind_of_file(name, content, trained_run, test_table, tmp_path):
    path = write_file(tmp_path / name, content)
    with pytest.raises(UserError, match="--out"):
        run_command("infer", "--ckpt", trained_run, test_table["path"][0], "--out", path)
    assert path.read_text() == content
