"""Check fungiclef against reference files that the repository cannot hold. See docs/development.md."""

import argparse
import contextlib
import io
import json
import shutil
import tempfile
import zlib
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from fungiclef.class_index import ClassIndex
from fungiclef.cli import execute
from fungiclef.data.annotations import CUSTOM_COLUMN_PREFIX
from fungiclef.data.dataset import Dataset
from fungiclef.data.metadata import get_prior_fields
from fungiclef.data.splits import assign_folds
from fungiclef.decision.calibration import TopKCandidates
from fungiclef.decision.functional import safe_log, softmax
from fungiclef.decision.parts.priors import fit_metadata_priors
from fungiclef.models.metaformer import MetaFormer
from fungiclef.models.weights import load_metaformer_weights
from harness import evaluate_submission, print_header, print_row

DF20_MINI_TABLE = "2022/DF20M-public_test_metadata_PROD.csv"
PRIOR_TABLES = {DF20_MINI_TABLE: "level2Name", "2025": "elevation,landcover,biogeographicalRegion,region,district"}
"""The `data.metadata_columns` of each data location."""
NUM_FOLDS = 5
BASELINE = "class frequency alone"


def generate_tensor(name, shape):
    """Return the deterministic weights with which the reference logits were computed."""
    values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape)
    if name.endswith("running_var"):
        values = 1 + 0.1 * abs(values)
    elif name.endswith("weight"):
        values = 1 + 0.1 * values if len(shape) == 1 else values / np.sqrt(np.prod(shape[1:]))
    elif "bias_table" not in name and "cls_token" not in name:
        values = 0.1 * values
    return torch.tensor(values, dtype=torch.float32)


@torch.no_grad()
def check_metaformer(reference_directory, work_directory):
    print_header("variant", "maximum difference from the authors' logits")
    weights_path = work_directory / "weights.pth"
    for name, vectors in json.loads((reference_directory / "metaformer_vectors.json").read_text()).items():
        state_dict = {key: generate_tensor(key, shape) for key, shape in vectors["tensors"].items()}
        torch.save({"model": state_dict}, weights_path)
        network = MetaFormer(name, 96, [4, 34, 32, 31]).eval()
        head = torch.nn.Linear(network.num_features, 20)
        load_metaformer_weights(network, weights_path, head)
        rng = np.random.default_rng(0)
        images = torch.tensor(rng.standard_normal((2, 3, 96, 96))).float()
        metadata = torch.tensor(rng.standard_normal((2, 101))).float()
        difference = head(network(images, metadata)) - torch.tensor(vectors["logits"])
        print_row(name, f"{difference.abs().max():.1e}")


def check_metrics(reference_directory, _):
    directory = reference_directory / "tables" / "2023"
    names = ("macro_f1", "track1", "track2", "track4")
    metrics = evaluate_submission(
        directory / "model_a_thresholded.csv",
        directory / "val_labels_poisonous_set_to_0.csv",
        "--poison",
        directory / "poison_status_list.csv",
    )
    print_header(*names)
    print_row(*(f"{metrics[name]:.6f}" for name in names))


def check_priors(reference_directory, _):
    for location, metadata_columns in PRIOR_TABLES.items():
        dataset = Dataset(reference_directory / "tables" / location, {"metadata_columns": metadata_columns})
        measure_priors(dataset.train_val_table.drop_duplicates("observation"))
        print()


def compute_losses(logits, targets):
    return -safe_log(softmax(logits)[np.arange(len(targets)), targets])


def combine_terms(terms, targets, folds):
    """Return the sum of `terms`, with weights that are fitted on the other folds as a decision fits them."""
    logits = np.zeros_like(terms[0])
    # Random negatives keep the weights unbiased. There are no image logits to rank the classes by.
    ranking = np.random.default_rng(0).random(logits.shape, np.float32)
    for fold in range(NUM_FOLDS):
        is_validation = folds == fold
        candidates = TopKCandidates.from_logits(ranking, np.where(is_validation, -1, targets), folds, class_balance=0)
        weights = candidates.fit_weights([candidates.gather(term) for term in terms])
        logits[is_validation] = sum(weight * term[is_validation] for weight, term in zip(weights, terms, strict=True))
    return logits


def measure_priors(table):
    """Cross-validate the log loss of predicting the species from metadata alone."""
    class_ids = np.unique(table["label"])
    targets = ClassIndex.from_ids(class_ids).encode_labels(table["label"].to_numpy())
    folds = assign_folds(table, NUM_FOLDS, 0)
    terms = defaultdict(lambda: np.zeros((len(table), len(class_ids)), np.float32))
    for fold in range(NUM_FOLDS):
        is_validation = folds == fold
        terms[BASELINE][is_validation] = np.log(np.bincount(targets[~is_validation], minlength=len(class_ids)) + 1)
        fields = get_prior_fields(table[is_validation])
        for name, prior in fit_metadata_priors(table[~is_validation], class_ids).items():
            terms[name][is_validation] = prior.compute_log_ratios(fields[name], len(class_ids))

    losses = {name: compute_losses(terms[BASELINE] + (name != BASELINE) * terms[name], targets) for name in terms}
    built_in_names = [name for name in terms if CUSTOM_COLUMN_PREFIX + name not in table]
    combinations = {
        "weighted, without location": [name for name in built_in_names if name != "location"],
        "weighted, with location": built_in_names,
        "weighted, with location and custom columns": list(terms),
    }
    for label, names in combinations.items():
        losses[label] = compute_losses(combine_terms([terms[name] for name in names], targets, folds), targets)
    print_header(f"prior ({len(table):,} observations, {len(class_ids)} species)", "log loss", "gain (95%)")
    for name, prior_losses in losses.items():
        gains = np.subtract(losses[BASELINE], prior_losses)
        half_width = 1.96 * gains.std() / len(gains) ** 0.5
        print_row(name, f"{np.mean(prior_losses):.3f}", f"{gains.mean():.3f} ± {half_width:.3f}")


def create_placeholder_images(directory):
    placeholder_path = directory / "placeholder.jpg"
    Image.new("RGB", (40, 30), "brown").save(placeholder_path)
    for split in Dataset(directory).splits:
        image_directory = directory / Dataset(directory).edition.image_directories[split][0]
        image_directory.mkdir(parents=True)
        for image_id in Dataset(directory).get_table(split)["image_id"]:
            (image_directory / image_id).hardlink_to(placeholder_path)


def check_tables(reference_directory, work_directory):
    """Run each edition's real tables through train, infer and evaluate, with placeholder images."""
    print_header("edition", "training rows", "classes", "submission rows", "header", "metric")
    for source in sorted((reference_directory / "tables").iterdir()):
        directory = shutil.copytree(source, work_directory / source.name, copy_function=shutil.copyfile)
        directory.chmod(0o755)
        mini_path = work_directory / DF20_MINI_TABLE
        if mini_path.parent == directory:
            mini_path.rename(mini_path.with_name("DF20M-train_metadata_PROD.csv"))
        create_placeholder_images(directory)

        dataset = Dataset(directory)
        run = work_directory / f"run-{source.name}"
        solution_path = work_directory / f"solution-{source.name}.csv"
        labeled_split = "val" if "val" in dataset.splits else "train"
        dataset.get_table(labeled_split)[["observation", "label"]].to_csv(solution_path, index=False)
        overrides = ["train.epochs=1", "data.image_size=32", "train.batch_size=256"]
        with contextlib.redirect_stdout(io.StringIO()):
            execute(["train", "--config", "demo_convnext", "--data", directory, "--out", run, *overrides])
            execute(["infer", "--ckpt", run, "--data", directory, "--out", run / "test.csv"])
            execute(["evaluate", run / "test.csv", "--data", directory])
            execute(
                ["infer", "--ckpt", run, "--data", directory, "--split", labeled_split, "--out", run / "labeled.csv"]
            )
        metric = evaluate_submission(run / "labeled.csv", solution_path)["metric"]
        header, *rows = (run / "test.csv").read_text().splitlines()
        train_count = len(dataset.get_table("train"))
        print_row(dataset.edition.name, train_count, len(dataset.classes), len(rows), header, metric)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="contains metaformer_vectors.json and tables/")
    args = parser.parse_args()
    for check in (check_metaformer, check_metrics, check_priors, check_tables):
        with tempfile.TemporaryDirectory() as temporary_directory:
            check(args.directory, Path(temporary_directory))
        print()


if __name__ == "__main__":
    main()
