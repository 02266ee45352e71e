"""Backbones, classification heads and fine-grained methods."""
