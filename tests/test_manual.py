"""The manual's walk-through runs as written, on synthetic images and with tiny models instead of downloads."""

import re
import shlex

from support import PROJECT_ROOT, TINY_OVERRIDES, read_predictions, run_command

TINY_CONFIG_ARGUMENTS = {
    "probe_convnext_base": ["demo_convnext", "probe.heads=[prototypes]", "infer.tta=centre", *TINY_OVERRIDES],
    "finetune_cpu": ["demo_convnext", *TINY_OVERRIDES, "train.epochs=1"],
}


def list_anchors(page_path):
    headings = re.findall(r"^#+ (.*)", page_path.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_competition_walk_through(data_directory, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    substitutions = TINY_CONFIG_ARGUMENTS | {"DATA": [data_directory]}
    page = (PROJECT_ROOT / "docs" / "competition.md").read_text()
    for language, block in re.findall(r"```(bash|python)\n(.*?)```", page, re.DOTALL):
        if language == "python":
            exec(block, {})
            continue
        for line in block.splitlines():
            _, program, *documented_arguments = shlex.split(line)
            arguments = [value for text in documented_arguments for value in substitutions.get(text, [text])]
            run_command(program.removesuffix(".py").replace("_", "-"), *arguments)

    submissions = tmp_path / "submissions"
    assert read_predictions(submissions / "final.csv") == read_predictions(submissions / "ours.csv")
    assert (tmp_path / "runs" / "tuned" / "val.npz").exists()
    printed = capsys.readouterr().out
    for text in ("train.freeze=0.8", "Valid", "unknown_probability"):
        assert text in printed


def test_all_relative_links_resolve():
    pages = [PROJECT_ROOT / "README.md", PROJECT_ROOT / "CHANGELOG.md", *(PROJECT_ROOT / "docs").glob("*.md")]
    for page in pages:
        for relative_path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / relative_path if relative_path else page
            assert target.exists(), f"{page.name} links to {relative_path}"
            assert not anchor or anchor in list_anchors(target), f"{page.name} links to {relative_path}#{anchor}"
