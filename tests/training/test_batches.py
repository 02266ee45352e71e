import numpy as np
import pytest
import torch

from fungiclef.training.batches import compute_sampling_weights, mix_pair, sample_rows
from fungiclef.training.memory import round_down_to_divisor
from support import create_tiny_config


@pytest.mark.parametrize("method", ["mixup", "cutmix"])
def test_images_and_metadata_are_mixed_by_returned_lambda(method):
    images = np.repeat(np.uint8([200, 0]), 32 * 32 * 3).reshape(2, 32, 32, 3)
    metadata = np.float32([[1], [0]])
    config = create_tiny_config(f"augment.{method}=1").augment
    mixup_lambda = mix_pair(images, metadata, config, np.random.default_rng(3))
    assert 0.02 < mixup_lambda < 0.98
    expected = [mixup_lambda, 1 - mixup_lambda]
    np.testing.assert_allclose(images.mean((1, 2, 3)) / 200, expected, atol=0.005)
    np.testing.assert_allclose(metadata[:, 0], expected, atol=0.005)


@pytest.mark.parametrize(("class_balance", "expected"), [(0, [1, 9, 90]), (0.5, [7.4, 22.2, 70.3]), (1, [33.3] * 3)])
def test_class_balance_sets_class_frequencies(class_balance, expected):
    labels = np.repeat([-1, 0, 1, 3], [20, 1, 9, 90])
    weights = compute_sampling_weights(labels, class_balance)
    assert [weights[labels == label].sum() for label in (-1, 0, 1, 3)] == pytest.approx([20, *expected], abs=0.1)
    rows = sample_rows(weights, len(labels), np.random.default_rng(0))
    assert (abs(np.bincount(rows, minlength=len(labels)) - weights) < 1).all()


def test_epoch_covers_every_row_in_equal_batches(create_trainer):
    dataset = create_trainer("train.epochs=1", "train.batch_size=13").dataset
    batches = [spec.row_indices for spec in dataset.iter_specs(0, 13)]
    assert set(map(len, batches)) == {dataset.batch_size}
    assert set(np.ravel(batches)) == set(range(len(dataset.labels)))


@pytest.mark.parametrize(("batch_size", "expected"), [(128, 32), (127, 50)])
def test_micro_batch_size_divides_batch_size_where_possible(batch_size, expected):
    assert round_down_to_divisor(50, batch_size) == expected


def test_repeated_row_is_augmented_differently(create_trainer):
    dataset = create_trainer().dataset
    spec = next(dataset.iter_specs(0, 16))._replace(row_indices=[0, 0])
    images = torch.cat([dataset[spec].images, dataset[spec._replace(step=1)].images])
    assert len(images.unique(dim=0)) == 4
