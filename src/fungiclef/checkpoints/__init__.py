"""Saving, loading, migrating, converting and anonymizing checkpoints."""
