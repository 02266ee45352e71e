"""Importing the package has no side effects."""

import os
import sys

import fungiclef
from api_support import BLOCK_NETWORK_SCRIPT
from support import run_process

LAZY_IMPORT_SCRIPT = """
import sys, fungiclef
assert not {"torch", "pandas"} & sys.modules.keys()
import gc, logging, PIL.Image, signal

def get_global_state():
    log_handlers = list(logging.getLogger("fungiclef").handlers)
    return PIL.Image.MAX_IMAGE_PIXELS, gc.get_threshold(), signal.getsignal(signal.SIGINT), log_handlers

initial_state = get_global_state()
assert all(callable(getattr(fungiclef, name)) for name in fungiclef.__all__)
assert get_global_state() == initial_state
"""
IMPORT_ALL_SCRIPT = """
import importlib, pkgutil
modules = [importlib.import_module(module.name) for module in pkgutil.walk_packages(fungiclef.__path__, "fungiclef.")]
print(len(modules))
"""


def test_imports_are_lazy_and_neither_modify_global_state_nor_access_the_network():
    script = BLOCK_NETWORK_SCRIPT + LAZY_IMPORT_SCRIPT + IMPORT_ALL_SCRIPT
    result = run_process(sys.executable, "-c", script, env=os.environ | {"HF_HUB_OFFLINE": "0"})
    assert result.returncode == 0, result.stderr
    assert "NETWORK" not in result.stdout
    assert int(result.stdout) > 50


def test_public_names_are_listed_and_documented():
    assert dir(fungiclef) == sorted(fungiclef.__all__)
    assert all(getattr(fungiclef, name).__doc__ for name in fungiclef.__all__)
    assert not hasattr(fungiclef, "no_such_name")
