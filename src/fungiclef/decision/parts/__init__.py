"""The parts of a fitted policy. `policy.PARTS` lists them in order."""
