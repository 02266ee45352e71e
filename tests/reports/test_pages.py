"""The overlap report and the data page in Chromium.

Starting a browser context or a tab costs more than a test does, so all tests use the same two tabs.
"""

import csv
import io
import json
import random
import re
import shutil
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright

from fungiclef.data.corrections import apply_corrections
from fungiclef.data.dataset import Dataset
from fungiclef.errors import UserError
from fungiclef.io import compute_digest
from fungiclef.reports.overlap_report import write_overlap_report
from support import create_noisy_logits, create_scores, run_command, save_scores, write_file

pytestmark = [
    pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH"),
    pytest.mark.usefixtures("stub_recommendation"),  # function scope, so `report_page` has a real recommendation
]

NUM_CLASSES = 6
DESKTOP_VIEWPORT = {"width": 1280, "height": 720}
PHONE_VIEWPORT = {"width": 390, "height": 844}


@pytest.fixture(scope="module")
def browser_context():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        context = browser.new_context(permissions=["clipboard-read", "clipboard-write"], viewport=DESKTOP_VIEWPORT)
        context.set_default_timeout(30_000)
        context.new_page()
        yield context


@pytest.fixture
def tab(browser_context):
    """The first tab, with empty storage. A script error, or a request for any other resource, fails the test."""
    failures = []

    def record_error(error):
        failures.append(error.error)

    def record_request(request):
        if not request.is_navigation_request() and not request.url.startswith(("data:", "blob:")):
            failures.append(request.url)

    browser_context.on("weberror", record_error)
    browser_context.on("request", record_request)
    first_tab = browser_context.pages[0]
    yield first_tab
    browser_context.remove_listener("weberror", record_error)
    browser_context.remove_listener("request", record_request)
    if first_tab.url.startswith("file:"):
        first_tab.evaluate("localStorage.clear()")
    assert not failures


@pytest.fixture
def second_tab(browser_context, tab):
    """Another tab with the same storage as `tab`."""
    if len(browser_context.pages) == 1:
        browser_context.new_page()
    yield browser_context.pages[1]
    browser_context.pages[1].goto("about:blank")


def write_dataset_scores(data_directory, output_directory, signals, **fields):
    """Write one scores file per signal. All models confidently misclassify the first image as the same class."""
    dataset = Dataset(data_directory)
    table = dataset.train_val_table
    default_fields = {
        "labels": table["label"],
        "paths": table["path"].tolist(),
        "image_ids": table["image_id"].tolist(),
        "class_names": dataset.classes.names,
        "origin": dataset.get_provenance_fields("val"),
    }
    paths = []
    for seed, signal in enumerate(signals):
        logits = create_noisy_logits(table["label"], NUM_CLASSES, signal, seed)
        logits[0, (table["label"][0] + 1) % NUM_CLASSES] = 30
        scores = create_scores(logits, table["observation"], **default_fields | fields)
        paths.append(save_scores(scores, output_directory / f"<i>$_{seed}^.npz"))  # the name must be escaped
    return paths


def write_page(scores_paths, output_directory, **options):
    """Write a report, and return the path of its page."""
    write_overlap_report(scores_paths, output_directory, gallery=6, **options)
    return output_directory / "index.html"


@pytest.fixture(scope="module")
def all_scores_paths(data_directory, tmp_path_factory):
    """Two weak models, and one that misclassifies only the first image."""
    return write_dataset_scores(data_directory, tmp_path_factory.mktemp("scores"), signals=(0.5, 0.7, 30))


@pytest.fixture(scope="module")
def scores_paths(all_scores_paths):
    return all_scores_paths[:2]


@pytest.fixture(scope="module")
def report_page(scores_paths, tmp_path_factory):
    return write_page(scores_paths, tmp_path_factory.mktemp("report"))


def load_page(tab, path):
    tab.goto(path.as_uri())
    return tab


def set_tags(tab, item_indices, error_class):
    """Tag the gallery's visible items at `item_indices`."""
    for index in item_indices:
        tab.locator("#gallery .tag:visible").nth(index).select_option(error_class)


def get_item_tags(tab):
    tags = tab.locator(".tag").evaluate_all("tags => tags.map((tag) => [tag.closest('.item').dataset.id, tag.value])")
    return {item_id: error_class for item_id, error_class in tags if error_class}


def download_export(tab, kind, path):
    """Click the export button of `kind` ("tags" or "corrections"), and return the table that it saves to `path`."""
    with tab.expect_download() as download:
        tab.click(f"#export-{kind}")
    download.value.save_as(path)
    return pd.read_csv(path, dtype=str)


# Tags


def test_tags_survive_second_tab_and_report_with_other_models(all_scores_paths, report_page, tab, second_tab, tmp_path):
    load_page(tab, report_page)
    load_page(second_tab, report_page)
    set_tags(tab, [0, 1], "poor quality")
    set_tags(second_tab, [2], "other")
    expect(tab.locator("#tag-fractions")).to_contain_text("66.7%")
    assert len(download_export(tab, "tags", tmp_path / "tags.csv")) == 3
    set_tags(tab, [0, 3], "non-target subject")

    load_page(tab, write_page(all_scores_paths, tmp_path / "out", tags=tmp_path / "tags.csv"))  # one image is hard
    error_classes = download_export(tab, "tags", tmp_path / "all.csv")["error_class"]
    assert sorted(error_classes) == ["non-target subject", "non-target subject", "other", "poor quality"]


def test_edited_tags_file_merges_with_unexported_changes(scores_paths, report_page, tab, second_tab, tmp_path):
    tags_path = tmp_path / "tags.csv"
    load_page(tab, report_page)
    set_tags(tab, [0], "poor quality")
    set_tags(tab, range(5), "other")
    item_ids = tab.locator("#gallery .item:visible").evaluate_all("items => items.map((item) => item.dataset.id)")
    reverted_id, deleted_id, conflicting_id, changed_later_id, edited_id, added_later_id = item_ids
    table = download_export(tab, "tags", tags_path).set_index("id")
    set_tags(tab, [2, 3, 5], "non-target subject")
    table.loc[[reverted_id, conflicting_id, edited_id], "error_class"] = "Poor quality"
    table.drop(deleted_id).to_csv(tags_path)

    merged_page = write_page(scores_paths, tmp_path / "out", tags=tags_path)
    load_page(second_tab, merged_page)
    expected = dict.fromkeys([reverted_id, conflicting_id, edited_id], "poor quality")
    expected |= dict.fromkeys([changed_later_id, added_later_id], "non-target subject")
    assert get_item_tags(second_tab) == expected
    expect(tab.locator("#gallery .tag:visible").nth(1)).to_have_value("")
    assert get_item_tags(tab) == expected

    # A file's edit applies once: later changes survive a reload and another report from the same file.
    second_tab.locator("#conflict-rows button").first.click()
    set_tags(second_tab, [1], "other")
    expected |= {conflicting_id: "non-target subject", deleted_id: "other"}
    assert get_item_tags(load_page(second_tab, merged_page)) == expected
    assert get_item_tags(load_page(second_tab, write_page(scores_paths, tmp_path / "out", tags=tags_path))) == expected


def test_back_navigation_keeps_each_tag_on_its_item(report_page, tab):
    load_page(tab, report_page)
    set_tags(tab, [0], "other")
    tab.locator("#selection").select_option(index=4)  # reorders the items
    expected = get_item_tags(tab)
    tab.goto("about:blank")
    tab.go_back()
    tab.evaluate("new Promise((resolve) => setTimeout(resolve, 100))")  # form restoration follows the load event
    assert get_item_tags(tab) == expected
    assert {key.rpartition("/")[2] for key in tab.evaluate("Object.keys(localStorage)")} == expected.keys()


def test_released_storage_keys_are_read(data_directory, report_page, tab, tmp_path):
    load_page(tab, report_page)
    class_names = sorted(Dataset(data_directory).classes.names)
    for index, scope in enumerate([compute_digest(class_names, False), compute_digest(data_directory, False)]):
        entry = [f"fungiclef/{scope}/tags-by-photo/{index}.jpg", json.dumps(["other", "poor quality"])]
        tab.evaluate("([key, value]) => localStorage.setItem(key, value)", entry)
    table = download_export(load_page(tab, report_page), "tags", tmp_path / "tags.csv")
    assert table[["id", "error_class"]].to_numpy().tolist() == [["0.jpg", "poor quality"], ["1.jpg", "poor quality"]]


def test_page_without_storage_warns_and_still_exports(report_page, tab, tmp_path):
    load_page(tab, report_page)
    tab.evaluate("""() => { Object.defineProperty(window, "localStorage", {get() { throw new Error("denied"); }}); }""")
    set_tags(tab, [0, 1], "other")
    expect(tab.locator("#storage-status.warning")).to_be_visible()
    assert len(download_export(tab, "tags", tmp_path / "tags.csv")) == 2
    tab.reload()  # restores localStorage for the teardown


# Label corrections


def test_exported_correction_applies_to_training_table(data_directory, report_page, tab, tmp_path):
    dataset = Dataset(data_directory)
    table = dataset.train_val_table
    is_first_observation = table["observation"] == table["observation"][0]
    item = load_page(tab, report_page).locator("#labels .item").first
    thumbnail_counts = item.locator(".thumbnails").evaluate_all("rows => rows.map((row) => row.children.length)")
    assert thumbnail_counts == [is_first_observation.sum(), 3, 3]
    assert item.locator(".predictions li").count() == 2

    item.locator(".class-input").fill("No such fungus")
    item.locator(".class-input").press("Enter")
    expect(item.locator(".input-error")).to_be_visible()
    expect(tab.locator("#export-bar")).to_be_hidden()

    item.locator(".accept").click()
    download_export(load_page(tab, report_page), "corrections", tmp_path / "corrections.csv")
    corrected_table, _ = apply_corrections(table, tmp_path / "corrections.csv", dataset.classes)
    expected_labels = np.where(is_first_observation, (table["label"] + 1) % NUM_CLASSES, table["label"])
    assert corrected_table["label"].tolist() == expected_labels.tolist()


def test_undo_after_narrowing_to_one_image_leaves_no_correction(report_page, tab):
    item = load_page(tab, report_page).locator("#labels .item:has(.whole-observation)").first
    item.evaluate("item => { item.hidden = false; }")
    item.locator(".accept").click()
    item.locator(".whole-observation").uncheck()
    expect(tab.locator("#corrections-rows tbody tr")).to_have_count(1)
    item.locator(".accept").click()
    expect(tab.locator("#export-bar")).to_be_hidden()


def test_row_deleted_from_corrections_file_stays_deleted_in_all_reports(scores_paths, report_page, tab, tmp_path):
    corrections_path = tmp_path / "corrections.csv"
    load_page(tab, report_page)
    tab.locator("#labels .item:has(.whole-observation) .accept").first.evaluate("button => button.click()")
    edited_table = download_export(tab, "corrections", corrections_path)[1:]
    edited_table.to_csv(corrections_path, index=False)
    for page in (write_page(scores_paths, tmp_path / "out", corrected=corrections_path), report_page):
        exported_table = download_export(load_page(tab, page), "corrections", tmp_path / "exported.csv")
        assert exported_table["image_path"].tolist() == edited_table["image_path"].tolist()


@pytest.fixture(scope="module")
def suggestions_page(scores_paths, report_page, tmp_path_factory):
    """A report with the unedited label_errors.csv as --corrected."""
    suggestions_path = report_page.with_name("label_errors.csv")
    return write_page(scores_paths, tmp_path_factory.mktemp("suggestions"), corrected=suggestions_path)


def test_unedited_suggestions_do_not_replace_browser_corrections(report_page, suggestions_page, tab):
    load_page(tab, report_page).locator("#labels .keep").first.click()
    load_page(tab, suggestions_page)
    expect(tab.locator("#labels .keep").first).to_have_attribute("aria-pressed", "true")


def test_unedited_suggestions_do_not_propagate_to_other_reports(report_page, suggestions_page, tab):
    load_page(tab, suggestions_page)
    expect(tab.locator("#labels .accept").first).to_have_attribute("aria-pressed", "true")
    load_page(tab, report_page)
    expect(tab.locator("#export-bar")).to_be_hidden()


# Consistency of the items and the exports

# Returns, after each action, what the items and the export tables show and the text of both exported files.
APPLY_ACTIONS_SCRIPT = """async (actions) => {
    const items = [...document.querySelectorAll(".item")];
    HTMLAnchorElement.prototype.click = () => {};  // suppresses the downloads

    const applyAction = ({itemIndex, selector, value}) => {
        const control = items[itemIndex].querySelector(selector);
        if (control?.matches(".tag, .class-input")) {
            control.value = value;
            for (const type of ["input", "change"]) control.dispatchEvent(new Event(type));
        } else {
            control?.click();
        }
    };
    const readItem = (item) => ({
        id: item.dataset.id,
        imageIds: JSON.parse(item.dataset.imageIds),
        originalLabel: item.dataset.label,
        selectedLabel: item.querySelector("[aria-pressed=true]")?.value ?? item.querySelector(".class-input").value,
        isWholeObservation: item.querySelector(".whole-observation")?.checked ?? true,
        status: item.querySelector(".correction-status:not([hidden])")?.textContent ?? "",
        tag: item.querySelector(".tag")?.value ?? null,
    });
    const readTable = (kind) => [...document.querySelectorAll(`#${kind}-rows tbody tr`)].map(
        (row) => [row.cells[0].textContent, row.cells[1].textContent]);
    const readExport = (kind) => {
        let exportedBlob = new Blob([]);
        URL.createObjectURL = (blob) => (exportedBlob = blob);
        document.querySelector(`#export-${kind}:not([hidden])`)?.click();
        return exportedBlob.text();
    };

    const states = [];
    for (const action of actions) {
        applyAction(action);
        states.push({
            items: items.map(readItem),
            tables: {corrections: readTable("corrections"), tags: readTable("tags")},
            exports: {corrections: await readExport("corrections"), tags: await readExport("tags")},
        });
    }
    return JSON.stringify(states);  // much faster to transfer than nested objects
}"""


def parse_export(text, key_column, value_column):
    return {row[key_column]: row[value_column] for row in csv.DictReader(io.StringIO(text))}


def parse_status_counts(item):
    """Return the number of images per class that the item's correction status states."""
    counts = Counter()
    for clause in filter(None, item["status"].split("; ")):
        _, is_relabeled, class_name = clause.partition(" relabeled as ")
        counts[class_name if is_relabeled else item["originalLabel"]] = int(re.search(r"\d+", clause)[0])
    return counts


def assert_items_match_exports(state):
    labels = parse_export(state["exports"]["corrections"], "image_path", "species")
    tags = parse_export(state["exports"]["tags"], "id", "error_class")
    assert dict(state["tables"]["corrections"]) == labels
    assert dict(state["tables"]["tags"]) == tags
    for item in state["items"]:
        exported_labels = [labels.get(image_id, "") for image_id in item["imageIds"]]
        assert parse_status_counts(item) == Counter(filter(None, exported_labels))
        assert item["selectedLabel"] == exported_labels[0]
        if exported_labels[0]:
            assert item["isWholeObservation"] == (len(set(exported_labels)) == 1)
        assert item["tag"] in (None, tags.get(item["id"], ""))


@pytest.mark.parametrize("per", ["photo", "observation"])
def test_items_match_exports_after_random_actions(per, data_directory, scores_paths, report_page, tab, tmp_path):
    page = report_page if per == "photo" else write_page(scores_paths, tmp_path, per=per)
    load_page(tab, page)
    image_ids = tab.locator(".item").evaluate_all("items => items.map((item) => JSON.parse(item.dataset.imageIds))")
    # Items of the same observation interact, so the actions are concentrated on two observations.
    observations = [sorted(ids) for ids in image_ids if len(ids) > 1][:2]
    item_indices = [index for index, ids in enumerate(image_ids) if sorted(ids) in observations]
    item_indices.append(len(image_ids) - 1)
    values_by_selector = {
        ".class-input": [*Dataset(data_directory).classes.names[:3], "unknown", "", "No such fungus"],
        ".tag": ["", "other", "poor quality"],
    }
    selectors = [".accept", ".accept", ".keep", ".whole-observation", ".whole-observation", *values_by_selector]
    rng = random.Random(0)
    actions = []
    for _ in range(40):
        selector = rng.choice(selectors)
        item_index = rng.choice(item_indices)
        value = rng.choice(values_by_selector.get(selector, [None]))
        actions.append({"itemIndex": item_index, "selector": selector, "value": value})

    states = json.loads(tab.evaluate(APPLY_ACTIONS_SCRIPT, actions[:20]))
    states += json.loads(load_page(tab, page).evaluate(APPLY_ACTIONS_SCRIPT, actions[20:]))

    assert any(state["tables"]["corrections"] for state in states)
    for state in states:
        assert_items_match_exports(state)


# Navigation and layout


def test_class_and_confusion_links_filter_gallery_and_search_finds_image(report_page, tab):
    load_page(tab, report_page)
    name_pairs = tab.evaluate("""() => [...document.querySelectorAll("[data-selection]")].map((link) => {
        link.click();
        const getNames = (element) => [...element.querySelectorAll("figcaption i, a i")].map((i) => i.textContent);
        return [getNames(link), getNames(document.querySelector("#gallery .item:not([hidden])"))];
    })""")
    assert len(name_pairs) == NUM_CLASSES + 15
    assert all(link_names == item_names for link_names, item_names in name_pairs)

    image_id = tab.locator("#gallery .item").last.get_attribute("data-id")
    tab.fill("#search", image_id)
    matches = tab.locator("#gallery .item:visible").evaluate_all("items => items.map((item) => ({...item.dataset}))")
    assert all(image_id in match["imageIds"] for match in matches)
    assert image_id in [match["id"] for match in matches]


def test_commands_are_copied_and_viewer_shows_two_panes(report_page, tab):
    load_page(tab, report_page)
    tab.bring_to_front()  # the clipboard requires focus
    tab.locator(".copy-button").first.click()
    assert tab.evaluate("navigator.clipboard.readText()").startswith("python postprocess.py ")

    image_rows = tab.locator("#labels .image-row")
    image_rows.nth(1).locator(".thumbnail").last.click()
    left_box, right_box = (image.bounding_box() for image in tab.locator("#viewer .full-image").all())
    assert left_box["y"] == right_box["y"]
    assert min(left_box["height"], right_box["width"]) > 500
    tab.keyboard.press("ArrowRight")
    expect(tab.locator("#viewer figcaption").last).to_have_text(image_rows.nth(2).locator("figcaption").text_content())


def test_hard_count_is_consistent_and_page_fits_phone_viewport(report_page, tab, request):
    tab.set_viewport_size(PHONE_VIEWPORT)
    request.addfinalizer(lambda: tab.set_viewport_size(DESKTOP_VIEWPORT))
    load_page(tab, report_page)

    counts = [int(text) for text in tab.locator("#correct-subsets td:last-child b").all_inner_texts()]
    hard_percentage = f"{counts[0] / sum(counts):.1%}"
    assert {hard_percentage, str(counts[0])} <= set(tab.inner_text(".stats a[href='#overlap']").split())
    assert tab.locator(".stacked-bar .hard").first.inner_text().startswith(hard_percentage)

    is_legible_script = """(width) => [...document.querySelectorAll("body *")].every((element) =>
        element.getBoundingClientRect().right <= width && parseFloat(getComputedStyle(element).fontSize) >= 13)"""
    assert tab.evaluate(is_legible_script, PHONE_VIEWPORT["width"])


def test_user_text_is_escaped_in_page_and_csv_files(data_directory, tab, tmp_path):
    class_names = [f'=Amanita <img src=x onerror="document.title=1"> $_{index}$' for index in range(NUM_CLASSES)]
    image_ids = [f"=1+{index}, \"</script><b>'.jpg" for index in range(len(Dataset(data_directory).train_val_table))]
    fields = {"class_names": class_names, "image_ids": image_ids, "origin": {}}
    paths = write_dataset_scores(data_directory, tmp_path, signals=(0.5, 0.5), **fields)

    load_page(tab, write_page(paths, tmp_path / "out"))
    assert tab.title() == "Overlap of 2 models"
    assert class_names[0] in tab.inner_text("#classes")
    assert "<i>$_0^" in tab.inner_text("#models")

    set_tags(tab, [0], "other")
    tab.locator("#labels .accept").first.click()
    tags_path = tmp_path / "tags.csv"
    corrections_path = tmp_path / "corrections.csv"
    download_export(tab, "tags", tags_path)
    download_export(tab, "corrections", corrections_path)
    summary = write_overlap_report(paths, tmp_path / "out", tags=tags_path, corrected=corrections_path, gallery=0)
    assert summary["error_classes"][-1]["tagged"] == 1
    assert "corrected_accuracy" in summary["models"][0]
    for path in tmp_path.rglob("*.csv"):
        cells = pd.read_csv(path, dtype=str, na_filter=False).to_numpy().ravel()
        assert not any(cell.startswith("=") for cell in cells)


# The data page


def test_data_page_shows_problems_class_sizes_samples_and_augmentation(data_copy, tab, tmp_path):
    dataset = Dataset(data_copy)
    corrupt_path = write_file(data_copy / dataset.get_table("train")["path"][0], "not an image")
    run_command("check", data_copy, "--out", tmp_path / "data.html", "--config", "demo_convnext")

    load_page(tab, tmp_path / "data.html")
    assert corrupt_path.name in tab.inner_text("#problems")
    assert tab.locator(".axis-labels b").first.inner_text().split()[0] == str(max(dataset.classes.counts))
    assert tab.locator("#samples .image-row").count() == NUM_CLASSES + 1  # the last row has the test images
    tab.locator("#augmentation .thumbnail").nth(1).click()
    assert (
        tab.locator("#viewer .full-image").last.evaluate("image => image.decode().then(() => image.naturalWidth)") > 0
    )


def test_data_page_does_not_overwrite_other_html_file(data_directory, tmp_path):
    with pytest.raises(UserError, match="--out"):
        run_command("check", data_directory, "--out", write_file(tmp_path / "notes.html", "<p>notes"))


def test_data_page_is_written_for_dataset_with_errors(data_copy, tab, tmp_path):
    shutil.rmtree(data_copy / "DF20")
    with pytest.raises(UserError):
        run_command("check", data_copy, "--out", tmp_path / "data.html")
    expect(load_page(tab, tmp_path / "data.html").locator("#problems .alert.danger").first).to_be_visible()
