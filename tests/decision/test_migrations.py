import json

import numpy as np

from decision_support import predict_class_ids
from fungiclef.decision.decision import Decision
from support import FIXTURE_DIRECTORY, create_scores


def test_format_1_decision_with_every_part_keeps_its_predictions():
    stored = json.loads((FIXTURE_DIRECTORY / "v1" / "every-part.json").read_bytes())
    migrated = Decision.model_validate(stored["decision"])
    reloaded = Decision.model_validate_json(migrated.model_dump_json())
    rows = np.arange(120)
    scores = create_scores(
        3 * np.sin(np.arange(120 * 6) ** 2).reshape(120, 6),
        rows * 2 // 3,
        metadata={"date": (rows // 8).astype(str), "habitat": (rows % 3).astype(str)},
        class_counts=np.arange(6),
    )
    assert predict_class_ids(reloaded, scores).tolist() == stored["answers"]


def test_format_1_rules_detect_hard_tail_classes_in_small_table():
    scores = create_scores([[9, 8.9, 0], [5, 0, 0]])
    migrated = Decision.model_validate({"format_version": 1, "rules": {"reject_share": 0.025}})
    assert predict_class_ids(migrated, scores).tolist() == [1, 0]
    assert predict_class_ids(Decision(), scores).tolist() == [0, 0]
