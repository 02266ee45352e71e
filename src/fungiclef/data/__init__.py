"""Datasets: discovery of tables and images, annotation parsing, splits, image decoding and transforms."""
