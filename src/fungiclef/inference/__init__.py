"""Inference: scores, embeddings and class predictions for images, and model export."""
