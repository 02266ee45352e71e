"""Writes a submission directory for FungiCLEF 2024, whose server ran it offline and could not install packages."""

import logging
import re
import sys
import sysconfig
import zipfile
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path, PurePath

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from fungiclef.config.plugins import are_plugins_importable, list_plugin_files
from fungiclef.inference.script_2024 import PACKAGES_FILE, PLUGIN_DIRECTORY, TEST_TABLE_FILE
from fungiclef.io import atomic_write, write_text_with_rotation

logger = logging.getLogger(__name__)

# The server's torch matches its GPU. Only training and reports need the other packages.
NOT_BUNDLED = {"torch", "torchvision", "albumentations", "matplotlib", "tensorboard", "tensorboardx"}
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# Its metadata declares BSD, but its wheels contain x265, which is GPL.
_GPL_WHEELS = {"pillow-heif"}
_GPL_LICENSE_PATTERN = re.compile(r"\bA?GPL|GNU (Affero )?General Public License")
# The installer writes these files, and they can contain local paths.
_INSTALLER_FILES = {"direct_url.json", "RECORD"}


def write_2024_submission(output_directory: Path) -> None:
    """Write script.py and an archive of fungiclef and its dependencies to the directory that holds the export."""
    with (
        atomic_write(output_directory / PACKAGES_FILE) as temporary_path,
        zipfile.ZipFile(temporary_path, "w", strict_timestamps=False) as archive,
    ):
        archive.comment = sysconfig.get_config_var("EXT_SUFFIX").encode()  # the Python version and the platform
        for archive_name, path in (_list_source_files() | _list_dependency_files() | _list_plugins()).items():
            archive.write(path, archive_name)
    script = Path(__file__).with_name("script_2024.py").read_text(encoding="utf-8")
    write_text_with_rotation(output_directory / "script.py", script)
    logger.info("Wrote the submission %s, with packages for Python %d.%d.", output_directory, *sys.version_info[:2])
    if not (output_directory / TEST_TABLE_FILE).exists():
        logger.info("Copy the organizers' %s into it before you upload it.", TEST_TABLE_FILE)


def resolve_requirements(packages: Iterable[str], excluded: set[str]) -> set[str]:
    """Return the canonical names of `packages` and their transitive requirements, without traversing `excluded`."""
    resolved: set[str] = set()
    pending = list(packages)
    while pending:
        package = canonicalize_name(pending.pop())
        if package in resolved or package in excluded:
            continue
        resolved.add(package)
        for requirement in map(Requirement, metadata.requires(package) or []):
            if not requirement.marker or requirement.marker.evaluate():
                pending.append(requirement.name)
    return resolved


def _list_source_files() -> dict[str, Path]:
    files = {path.relative_to(_PACKAGE_DIRECTORY.parent): path for path in _PACKAGE_DIRECTORY.rglob("*")}
    return {name.as_posix(): path for name, path in files.items() if _is_distributable(name) and path.is_file()}


def _list_plugins() -> dict[str, Path]:
    if not are_plugins_importable():
        logger.warning("%s cannot include a notebook's methods. Move them to a file, and import it.", PACKAGES_FILE)
    return {f"{PLUGIN_DIRECTORY}/{path.name}": path for path in list_plugin_files()}


def _list_dependency_files() -> dict[str, Path]:
    files = {}
    for package in sorted(resolve_requirements(_find_imported_packages(), excluded=NOT_BUNDLED | _GPL_WHEELS)):
        if _is_gpl(package):
            logger.warning("%s omits %s, which is under the GPL. Check that the server has it.", PACKAGES_FILE, package)
            continue
        for file in metadata.files(package) or []:
            path = Path(file.locate())
            if _is_distributable(file) and path.is_file():
                files[file.as_posix()] = path
    return files


def _is_distributable(name: PurePath) -> bool:
    """Return False for tests, for files outside the package, and for files that can contain local paths."""
    is_outside = name.is_absolute() or ".." in name.parts
    is_editor_file = name.name.startswith(".") or name.name.endswith("~")
    is_generated = "__pycache__" in name.parts or name.suffix in (".pyc", ".pth") or name.name in _INSTALLER_FILES
    return not (is_outside or is_editor_file or is_generated or "tests" in name.parts)


def _is_gpl(package: str) -> bool:
    """Return True if the package declares the GPL or the AGPL, which would extend to the entire submission."""
    fields = metadata.metadata(package)
    # Read only the first line of `License`: the rest may quote the licenses of bundled runtime libraries.
    first_line = (fields.get("License") or "").partition("\n")[0]
    declarations = [fields.get("License-Expression") or first_line, *fields.get_all("Classifier", [])]
    return any(
        _GPL_LICENSE_PATTERN.search(text) and " OR " not in text and " WITH " not in text for text in declarations
    )


def _find_imported_packages() -> set[str]:
    """Return the installed packages that the source imports. A clone that is not installed has no metadata to read."""
    source = "\n".join(path.read_text(encoding="utf-8") for path in _PACKAGE_DIRECTORY.rglob("*.py"))
    modules = set(re.findall(r"^\s*(?:from|import) (\w+)", source, re.MULTILINE))
    modules -= {"fungiclef", *sys.stdlib_module_names}
    packages_by_module = metadata.packages_distributions()
    return {package for module in modules for package in packages_by_module.get(module, [])}
