"""Post-processing: convert per-image logits to per-observation predictions, including the unknown class."""
