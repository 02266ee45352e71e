import torch

from fungiclef.models.probe import BlendedHead, ClassVectorHead, FeatureWhitener, KNNHead


def test_state_dict_round_trip_uses_the_stored_keys():
    head = BlendedHead()
    head.features["output"] = FeatureWhitener(mean=torch.rand(4), whitening=torch.rand(4, 4))
    head.heads["prototypes"] = ClassVectorHead(vectors=torch.rand(2, 4))
    head.heads["neighbours"] = KNNHead(
        embeddings=torch.rand(3, 4), labels=torch.tensor([0, 1, 1]), num_classes=torch.tensor(2)
    )
    state_dict = head.state_dict()
    assert state_dict.keys() == {
        *(f"features.output.{key}" for key in ("weight", "centre", "whitening")),
        *(f"heads.prototypes.{key}" for key in ("weight", "vectors")),
        *(f"heads.neighbours.{key}" for key in ("weight", "exemplars", "labels", "classes")),
    }

    loaded_head = BlendedHead()
    loaded_head.load_state_dict(state_dict)
    features = {"output": torch.rand(5, 4)}
    torch.testing.assert_close(loaded_head(features), head(features), atol=0, rtol=0)
    assert state_dict.keys() == loaded_head.state_dict().keys()
