"""Runs PyTorch's own distributed_test.py over nearwire, on the CPU, and counts the outcomes.

scripts/test-pytorch starts it. The arguments are patterns, of which a test's name must have one.
"""

import collections
import functools
import importlib
import inspect
import multiprocessing
import os
import sys
import tempfile
import unittest
from collections.abc import Callable
from typing import Any

INTERNAL = "torch.testing._internal"
SECONDS = 30
# Many tests are only for a back end that they name. Those that skip are tried under the next name.
NAMES = ("nearwire", "gloo", "mpi")
NOT_OFFERED = {"monitored_barrier": "PyTorch allows it only on a back end in C++"}


def over_nearwire(make: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(make)
    def redirected(*arguments: object, **named: object) -> Any:
        given = inspect.signature(make).bind(*arguments, **named).arguments
        return make(**given | {"backend": "nearwire"})

    return redirected


def prepare() -> None:
    os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", INIT_METHOD="file://")
    os.environ.setdefault("WORLD_SIZE", "4")
    importlib.import_module("nearwire.torch")
    importlib.import_module("torch._dynamo")
    dist: Any = importlib.import_module("torch.distributed")
    dist.init_process_group = over_nearwire(dist.init_process_group)
    dist.new_group = over_nearwire(dist.new_group)
    common: Any = importlib.import_module(f"{INTERNAL}.common_distributed")
    common.TIMEOUT_DEFAULT = SECONDS
    for feature in ("ddp", "subgroup", "plugin"):
        common.DistTestCases.backend_feature[feature].add("nearwire")


def load(backend: str) -> Any:
    """The class of the tests, which read the back end's name as they are imported."""
    os.environ["BACKEND"] = backend
    sys.modules.pop(module := f"{INTERNAL}.distributed.distributed_test", None)
    tests: Any = importlib.import_module(module)

    def set_up(case: Any) -> None:
        tests.TestDistBackend.setUp(case)
        tests.INIT_METHOD = os.environ["INIT_METHOD"]
        # A spawned rank would spend seconds on its imports.
        case._start_processes(multiprocessing.get_context("fork").Process)

    bases = tests.TestDistBackend, tests.DistributedTest._DistTestBase
    return type(f"As_{backend}", bases, {"setUp": set_up})


def main() -> int:
    prepare()
    names = unittest.TestLoader().getTestCaseNames(load(NAMES[0]))
    names = [name for name in names if any(it in name for it in sys.argv[1:] or [""])]
    left_out = {name: why for name in names for it, why in NOT_OFFERED.items() if it in name}
    reasons: dict[str, str] = {}
    waiting, failed = [name for name in names if name not in left_out], 0
    for backend in NAMES:
        case = load(backend)
        result = unittest.TextTestRunner().run(unittest.TestSuite(map(case, waiting)))
        failed += len(result.failures + result.errors)
        skipped = {test.id().rpartition(".")[2]: why for test, why in result.skipped}
        reasons = {
            name: reasons[name] if backend == "mpi" else why for name, why in skipped.items()
        }
        waiting = [*reasons]
    for why, count in collections.Counter(reasons.values()).most_common():
        print(f"{count:4} skipped: {why}")
    for why, count in collections.Counter(left_out.values()).most_common():
        print(f"{count:4} left out: {why}")
    passed = len(names) - len(reasons) - len(left_out) - failed
    print(f"{passed} passed, {len(reasons)} skipped, {len(left_out)} left out, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["TEMP_DIR"]:
        sys.exit(main())
