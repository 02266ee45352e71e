"""run_all.sh's interpreter selection and .venv handling, with shell scripts as fake interpreters."""

import shutil

import pytest

from support import PROJECT_ROOT, run_process, write_file

# Logs each `-m` call. It meets the requirements only inside .venv, after pip has succeeded.
FAKE_PYTHON = """#!/bin/bash
case "$1 $2" in
"-c "*version_info*) [[ {minor} -ge 12 ]] && echo "$0" ;;
"-c "*get_python_version*) echo 3.{minor} ;;
"-c "*pathlib*) echo "$PWD" ;;
"-c "*CC*) echo "$CC" ;;
"- "*) [[ $0 == */.venv/* && -e .venv/installed ]] ;;
"-m "*)
  echo "3.{minor} $2" >> calls.txt
  if [[ $2 == venv ]]; then rm -rf .venv && mkdir -p .venv/bin && cp "$0" .venv/bin/python; fi
  [[ $2 != pip || -z $PIP_FAILS ]] ;;
esac
"""


def write_fake_python(path, minor_version):
    write_file(path, FAKE_PYTHON.format(minor=minor_version)).chmod(0o755)


@pytest.fixture
def run_script(tmp_path):
    """Return a function that runs run_all.sh in `tmp_path`, with only the given interpreters on the PATH."""
    (tmp_path / "src" / "fungiclef").mkdir(parents=True)
    (tmp_path / "bin").mkdir()
    for name in ("run_all.sh", "requirements.txt", ".python-version"):
        shutil.copy(PROJECT_ROOT / name, tmp_path)
    for name in ("bash", "rm", "mkdir", "cp", "touch"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))

    def run_with_interpreters(minor_versions, **variables):
        for name, minor_version in minor_versions.items():
            write_fake_python(tmp_path / "bin" / name, minor_version)
        return run_process("bash", "run_all.sh", cwd=tmp_path, env={"PATH": str(tmp_path / "bin")} | variables)

    return run_with_interpreters


@pytest.mark.parametrize(
    ("interpreters", "venv_version", "variables", "expected_version", "is_recreated"),
    [
        ({"python3": 15}, None, {}, "3.15", True),
        ({"python3": 15, "python3.14": 14}, None, {}, "3.14", True),
        ({"python3": 11, "python3.12": 12}, None, {}, "3.12", True),
        ({"python3": 15}, 11, {}, "3.15", True),
        ({"python3": 15}, 13, {}, "3.13", False),
        ({"python3": 15, "python3.14": 14}, 14, {"PYTHON": "python3"}, "3.15", True),
    ],
)
def test_venv_python_version(
    interpreters, venv_version, variables, expected_version, is_recreated, run_script, tmp_path
):
    if venv_version:
        write_fake_python(tmp_path / ".venv" / "bin" / "python", venv_version)
        (tmp_path / ".venv" / "installed").touch()
    result = run_script(interpreters, **variables)
    assert result.returncode == 0, result.stderr
    modules = ["venv", "ensurepip", "pip", "fungiclef"] if is_recreated else ["fungiclef"]
    assert (tmp_path / "calls.txt").read_text().splitlines() == [f"{expected_version} {name}" for name in modules]


def test_old_python_is_rejected(run_script):
    result = run_script({"python3": 11})
    assert result.returncode == 2 and "3.12" in result.stderr


@pytest.mark.parametrize(("compiler", "mentions_compiler"), [("missing-cc -pthread", True), ("touch", False)])
def test_pip_failure_names_missing_compiler(compiler, mentions_compiler, run_script):
    result = run_script({"python3": 15}, PIP_FAILS="1", CC=compiler)
    assert result.returncode == 2 and ("stringzilla" in result.stderr) == mentions_compiler
