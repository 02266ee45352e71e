"""Self-contained HTML reports: the prediction overlap of several models, and the dataset overview."""
