"""Convert stored decisions of earlier formats when they are loaded. The predictions do not change."""

from typing import Any

type _Json = dict[str, Any]

# The current name of each format 2 score, and the factor that makes a larger score mean more unknown.
_FORMAT_2_SCORES = {
    "top logit": ("max_logit", -1),
    "lead": ("margin", -1),
    "energy": ("energy", -1),
    "entropy": ("entropy", 1),
    "embedding distance": ("prototype_distance", 1),
}
_UNCHANGED_FORMAT_1_POLICY_KEYS = ("metric", "class_ids", "scale", "reject_share", "min_probability")


def migrate_decision(stored: _Json) -> _Json:
    """Convert a decision of format 1 or 2 to format 3, and return any other unchanged.

    Raises:
        ValueError: If `stored` does not have the structure of its `format_version`.
    """
    version = stored.get("format_version")
    try:
        if version == 1:
            return _migrate_format_2(_migrate_format_1(stored))
        if version == 2:
            return _migrate_format_2(stored)
    except (KeyError, TypeError) as error:
        raise ValueError(f"not a valid decision of format {version} ({error})") from None
    return stored


def _migrate_format_1(stored: _Json) -> _Json:
    # Format 1 detected hard-tail classes in a table of any size.
    rules = stored.get("rules", {}) | {"trust_small_tables": True}
    policy = stored.get("policy") and _migrate_format_1_policy(stored["policy"])
    return stored | {"format_version": 2, "rules": rules, "policy": policy}


def _migrate_format_1_policy(stored: _Json) -> _Json:
    """Convert the flat fields and the `weights` mapping to a list of parts."""
    parts_by_stored_name = {
        "photos": {"name": "pooling", "method": stored["pooling"]},
        "photo count": {"name": "count"},
        "same-day companions": {"name": "companions", "same_species": stored["companions"]},
        # Format 1 ignored the class counts of the scores that it was applied to.
        "tail adjustment": {"name": "tail", "log_counts": stored["log_counts"], "always_these_counts": True},
    }
    for field, prior in stored["priors"].items():
        parts_by_stored_name[field] = {"name": "priors", "field": field, "prior": prior}
    parts = [parts_by_stored_name[name] | {"weight": weight} for name, weight in stored["weights"].items()]
    if stored["unknown"]:
        parts.append({"name": "unknown"} | stored["unknown"])
    if stored["metric"] == "macro_f1" and stored["min_probability"] is None:
        parts.append({"name": "expected"})
    return {key: stored[key] for key in _UNCHANGED_FORMAT_1_POLICY_KEYS} | {"parts": parts}


def _migrate_format_2(stored: _Json) -> _Json:
    policy = stored.get("policy")
    if policy:
        parts = [_migrate_unknown_part(part) if part["name"] == "unknown" else part for part in policy["parts"]]
        policy = policy | {"parts": parts}
    return stored | {"format_version": 3, "policy": policy}


def _migrate_unknown_part(stored: _Json) -> _Json:
    coefficients = {}
    for stored_name, coefficient in stored["coefficients"].items():
        name, sign = _FORMAT_2_SCORES[stored_name]
        coefficients[name] = sign * coefficient
    calibrator = {
        "coefficients": coefficients,
        "intercept": stored["intercept"],
        "class_offsets": stored.get("class_levels", []),
        "withheld_indices": stored.get("withheld", []),
        "corrections": stored.get("corrections", []),
    }
    return {"name": "unknown", "calibrator": calibrator}
