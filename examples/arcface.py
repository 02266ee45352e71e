"""A plugin: sub-center ArcFace (Deng et al., 2020), with an auxiliary genus classifier. See docs/plugins.md.

python train.py --config finetune --data DATA --out runs/arcface --cv --plugin examples/arcface.py model.method=arcface
"""

import pandas as pd
import torch
import torch.nn.functional as F
from torch import nn

import fungiclef


class SubCenterHead(nn.Module):
    """A class's logit is the scaled cosine similarity of the embedding to the closest of its centers."""

    def __init__(self, num_features, num_classes, num_centers, scale):
        super().__init__()
        self.centers = nn.Parameter(0.01 * torch.randn(num_classes, num_centers, num_features))
        self.scale = scale

    def forward(self, embeddings):
        with torch.autocast(embeddings.device.type, enabled=False):
            cosines = torch.einsum("bf,ckf->bck", F.normalize(embeddings.float()), F.normalize(self.centers, dim=2))
        return self.scale * cosines.amax(2)


@fungiclef.register_method("arcface")
class ArcFace(fungiclef.Classifier):
    defaults = {"centers": 3, "scale": 30, "margin": 0.1, "genus_weight": 0.3}

    def build(self):
        num_features = self.backbone.num_features
        self.head = SubCenterHead(num_features, self.num_classes, self.options["centers"], self.options["scale"])
        genus_indices, genera = pd.factorize(self.class_table["genus"])
        self.register_buffer("genus_indices", torch.tensor(genus_indices))
        self.genus_head = fungiclef.LinearHead(num_features, len(genera))

    def loss(self, images, metadata, criterion):
        embeddings = self.embed(images, metadata)
        is_known = criterion.labels >= 0
        labels = criterion.labels.clamp_min(0)

        # The margin is added to the angle of the target class, and only in training.
        angles = (self.head(embeddings) / self.head.scale).clamp(-0.9999, 0.9999).acos()
        margins = self.options["margin"] * F.one_hot(labels, self.num_classes) * is_known[:, None]
        logits = self.head.scale * (angles + margins).cos()
        species_loss = criterion(self.add_metadata_logits(logits, metadata))

        genus_losses = F.cross_entropy(self.genus_head(embeddings), self.genus_indices[labels], reduction="none")
        return species_loss + self.options["genus_weight"] * (is_known * genus_losses).mean()
