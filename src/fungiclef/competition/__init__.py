"""The competition's editions and metrics."""
