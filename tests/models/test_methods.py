import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fungiclef.errors import Paused
from fungiclef.models.classifier import Classifier
from fungiclef.models.methods import METHODS, dcl, maxent, mpncov, s3n, wsdan
from fungiclef.training.losses import BatchCriterion, ClassificationLoss
from support import (
    RESNET_OVERRIDE,
    assert_same_weights,
    create_tiny_config,
    create_tiny_model,
    infer_scores,
    train_run,
)

# The default embeddings of these methods have thousands of dimensions, which makes a run slow.
SMALL_HEAD_OVERRIDES = {"mpncov": ["model.method_options.channels=16"], "wsdan": ["model.method_options.maps=4"]}


def create_criterion(labels, *overrides):
    loss = ClassificationLoss(create_tiny_config(*overrides).train, num_classes=5)
    return BatchCriterion(loss, torch.tensor(labels))


def create_coordinate_image(size=64):
    """Return a batch of one image whose two channels hold each pixel's y and x coordinate."""
    return torch.stack(torch.meshgrid(torch.arange(size), torch.arange(size), indexing="ij"))[None].float()


@pytest.mark.parametrize("method", METHODS)
def test_method_trains_resumes_and_predicts(method, data_directory, tmp_path):
    overrides = [RESNET_OVERRIDE, f"model.method={method}", "train.epochs=1", "train.batch_size=32"]
    overrides += ["data.image_size=64", *SMALL_HEAD_OVERRIDES.get(method, [])]
    with pytest.raises(Paused):
        train_run(data_directory, tmp_path / "resumed", *overrides, "runtime.max_minutes=1e-6")
    resumed_run = train_run(data_directory, tmp_path / "resumed", *overrides)
    uninterrupted_run = train_run(data_directory, tmp_path / "uninterrupted", *overrides)
    assert_same_weights(resumed_run, uninterrupted_run)

    scores = infer_scores(resumed_run, data_directory, tmp_path / "submission.csv", "--split", "val", "--tta", "centre")
    assert np.ptp(scores.logits, axis=0).all()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("backbone", ["test_resnet", "test_convnext", "test_efficientnet", "mobilenetv3_small_050"])
def test_every_trainable_parameter_gets_a_finite_gradient_under_autocast(method, backbone):
    """DDP hangs on a trainable parameter that gets no gradient."""
    network = create_tiny_model(f"model.backbone={backbone}", f"model.method={method}").network.train()
    pixels = torch.randint(256, (2, 3, 64, 64), dtype=torch.uint8)
    with torch.autocast("cpu", torch.bfloat16):
        loss = network(pixels, torch.randn(2, 6), create_criterion([0, 3]))
    loss.backward()
    gradients = {name: parameter.grad for name, parameter in network.named_parameters() if parameter.requires_grad}
    assert [name for name, gradient in gradients.items() if gradient is None or not gradient.isfinite().all()] == []


@pytest.mark.parametrize("method", METHODS)
def test_add_to_logits_adds_a_linear_map_of_the_embeddings(method, monkeypatch):
    monkeypatch.setattr(wsdan, "apply_attention_crop", lambda images, *_, **__: images)
    network = create_tiny_model(RESNET_OVERRIDE, f"model.method={method}").network.eval()
    images = torch.randn(2, 3, 64, 64)
    metadata = torch.ones(2, 6)
    expected, embeddings = network.predict(images, metadata)
    weight = torch.randn(2, embeddings.shape[1]) / 10
    bias = torch.randn(2)
    expected[:, [3, 1]] += embeddings @ weight.T + bias

    network.add_to_logits(torch.tensor([3, 1]), weight, bias)
    torch.testing.assert_close(network.predict(images, metadata)[0], expected, atol=1e-4, rtol=1e-4)


def test_registered_method_is_selected_by_name(monkeypatch):
    class CustomMethod(Classifier):
        pass

    monkeypatch.setitem(METHODS, "custom", CustomMethod)
    assert type(create_tiny_model("model.method=custom").network) is CustomMethod


def test_mpncov_matrix_sqrt_matches_an_eigendecomposition():
    torch.manual_seed(0)
    samples = torch.randn(2, 6, 40, dtype=torch.float64, requires_grad=True)
    output_gradient = torch.randn(2, 6, 6, dtype=torch.float64)
    matrices = samples @ samples.mT / 40
    eigenvalues, eigenvectors = torch.linalg.eigh(matrices)
    expected = eigenvectors * eigenvalues.sqrt()[:, None] @ eigenvectors.mT
    actual = mpncov.compute_matrix_sqrt(matrices, num_iterations=15)

    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, samples, output_gradient, retain_graph=True),
        torch.autograd.grad(expected, samples, output_gradient),
    )
    torch.testing.assert_close(mpncov.compute_matrix_sqrt(matrices, num_iterations=5), expected, atol=0.02, rtol=0)


@pytest.mark.parametrize("scale", [0, 1, 2000])
def test_mpncov_pooling_is_finite_in_fp16(scale):
    feature_maps = (scale * torch.randn(2, 32, 4, 4)).half().requires_grad_()
    with torch.autocast("cpu", torch.float16):
        root = mpncov.compute_matrix_sqrt(mpncov.compute_covariance(feature_maps), num_iterations=5)
    root.mean().backward()
    assert root.isfinite().all()
    assert feature_maps.grad.isfinite().all()


def test_wsdan_crops_and_drops_the_attended_region():
    attention = torch.zeros(1, 8, 8)
    attention[0, 1:3, 5:7] = 1

    crop = wsdan.apply_attention_crop(create_coordinate_image(), attention, threshold=0.5, padding=0)[0]
    torch.testing.assert_close(crop.amin((1, 2)), torch.tensor([8.0, 40]), atol=1, rtol=0)
    torch.testing.assert_close(crop.amax((1, 2)), torch.tensor([23.0, 55]), atol=1, rtol=0)

    keep_mask = wsdan.apply_attention_drop(torch.ones(1, 1, 64, 64), attention, threshold=0.5)[0, 0]
    assert not keep_mask[10:22, 42:54].any()
    assert keep_mask[26:].all()
    assert keep_mask[:, :38].all()


def test_s3n_sampling_is_densest_at_the_peak():
    class_maps = torch.zeros(1, 5, 8, 8)
    class_maps[0, 2, 2, 5] = 1000
    response = s3n.compute_response_map(class_maps, entropy_threshold=0.2)
    radii = torch.full_like(response, 0.09)
    density = s3n.compute_sampling_density(s3n.find_peaks(response), response, radii, min_density=0.09)
    grid = s3n.compute_sampling_grid(density, torch.Size([128, 128]))[0]

    cell_coordinates = (grid.flatten(0, 1).flip(1) + 1) * 4
    sample_counts = torch.histogramdd(cell_coordinates, [8, 8], range=[0, 8, 0, 8]).hist
    assert sample_counts[2, 5] == sample_counts.max() > 3 * sample_counts.mean()


def test_dcl_shuffle_is_local_and_matches_the_location_targets():
    torch.manual_seed(0)
    source_indices = dcl.sample_region_permutation(50, 8, max_jitter=1, device=torch.device("cpu"))
    identity_indices = dcl.sample_region_permutation(50, 8, max_jitter=0, device=torch.device("cpu"))
    targets = dcl.compute_location_targets(source_indices)
    displacements = (targets - dcl.compute_location_targets(identity_indices)).abs() * 4  # in regions
    assert 0.99 < displacements.max() < 1.01
    assert (source_indices.flatten(1).sort().values == torch.arange(64)).all()

    shuffled_images = dcl.shuffle_regions(create_coordinate_image().expand(50, -1, -1, -1), source_indices)
    source_coordinates = (F.avg_pool2d(shuffled_images, 8) + 0.5) / 32 - 1
    torch.testing.assert_close(source_coordinates, targets)


def test_maxent_increases_the_prediction_entropy():
    criterion = create_criterion(range(5), "train.loss=cross_entropy")

    def compute_entropy_after_training(method):
        network = create_tiny_model(f"model.method={method}").network
        images = torch.randn(5, 3, 32, 32)
        metadata = torch.zeros(5, 6)
        optimizer = torch.optim.Adam(network.parameters(), lr=3e-3)
        for _ in range(60):
            optimizer.zero_grad()
            network.loss(images, metadata, criterion).backward()
            optimizer.step()
        logits, _ = network.predict(images, metadata)
        assert logits.argmax(1).tolist() == list(range(5))
        return maxent.compute_mean_entropy(logits)

    assert compute_entropy_after_training("maxent") > compute_entropy_after_training("plain") + 0.2
