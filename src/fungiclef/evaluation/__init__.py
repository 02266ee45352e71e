"""Evaluation of predictions, submission files, and the import of other programs' predictions."""
