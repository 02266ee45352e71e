"""Saving a submission never loses a previous one."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import fungiclef
from fungiclef.evaluation.submission import read_record
from support import create_scores, read_predictions, run_command, save_scores


def test_previous_submission_is_rotated_with_its_leaderboard_score(tmp_path, capsys):
    scores_path = save_scores(create_scores(np.diag([1, 2, 3, 4])), tmp_path / "a.npz")
    output_path = tmp_path / "submission.csv"
    rotated_path = tmp_path / "submission.1.csv"
    run_command("postprocess", scores_path, "--out", output_path)
    previous_text = output_path.read_text()
    run_command("submissions", "--record", output_path, "0.4321")
    run_command("postprocess", scores_path, "--out", output_path, "--reject-share", 0.5, "--hard-tail")
    assert rotated_path.read_text() == previous_text != output_path.read_text()
    assert "leaderboard" not in read_record(output_path)

    capsys.readouterr()
    run_command("submissions", tmp_path)
    (rotated_line,) = [line for line in capsys.readouterr().out.splitlines() if rotated_path.name in line]
    assert "0.4321" in rotated_line
    run_command("submissions", "--compare", output_path, rotated_path)
    assert " 2 of 4 " in capsys.readouterr().out


def test_concurrent_writers_keep_every_submission_with_its_record(tmp_path):
    writer_count = 8
    all_answers = [fungiclef.decide(create_scores(np.roll(np.eye(8), shift, 1))) for shift in range(writer_count)]

    def save_submission(index):
        all_answers[index].save(tmp_path / "submission.csv", command=str(index))

    with ThreadPoolExecutor(writer_count) as executor:
        list(executor.map(save_submission, range(writer_count)))
    paths = list(tmp_path.glob("*.csv"))
    assert len(paths) == writer_count
    for path in paths:
        assert read_predictions(path)["0"] == read_record(path)["command"]
