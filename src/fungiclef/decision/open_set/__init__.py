"""Open-set recognition: score functions, their calibration, and label-shift estimation."""
