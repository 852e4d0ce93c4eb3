"""mpi4py_rank.py FOLDER PATTERN...: one rank of a run of mpi4py's own tests.

A pattern matches the ids of tests, and leaves them out if it starts with a minus. The first failure
ends the job, since the other ranks would wait for this one. The file `running` names the test that
was under way, however the job ends. With ARRAYS=cupy or ARRAYS=sim, the buffers are on a GPU.
"""

import os
import sys
import unittest
from fnmatch import fnmatchcase
from pathlib import Path

import gpu_arrays

ARRAYS = os.environ.get("ARRAYS")
gpu_arrays.prepare(ARRAYS)

from mpi4py import MPI  # noqa: E402

WORLD = MPI.COMM_WORLD


class Result(unittest.TestResult):
    def startTest(self, test):
        super().startTest(test)
        WORLD.Barrier()
        if WORLD.rank == 0:
            Path("running").write_text(test.id())

    def stopTest(self, test):
        super().stopTest(test)
        if not self.wasSuccessful():
            print(*(trace for _, trace in self.errors + self.failures), file=sys.stderr, flush=True)
            WORLD.Abort(1)


def flatten(suite):
    for test in suite:
        yield from flatten(test) if isinstance(test, unittest.TestSuite) else [test]


def matches(test, patterns):
    return any(fnmatchcase(test.id(), pattern) for pattern in patterns)


def main(folder, *patterns):
    sys.path[0] = folder
    if ARRAYS:
        gpu_arrays.use(ARRAYS)
    wanted = [it for it in patterns if not it.startswith("-")]
    unwanted = [it[1:] for it in patterns if it.startswith("-")]
    modules = dict.fromkeys(pattern.split(".")[0] for pattern in wanted)
    loader = unittest.TestLoader()
    tests = [
        test
        for module in modules
        for test in flatten(loader.loadTestsFromModule(__import__(module)))
        if matches(test, wanted) and not matches(test, unwanted)
    ]
    result = unittest.TestSuite(tests).run(Result())
    WORLD.Barrier()
    if WORLD.rank == 0:
        Path("running").unlink(missing_ok=True)
        print(f"{result.testsRun - len(result.skipped)} tests passed")
    return 0 if result.wasSuccessful() else 1


sys.exit(main(*sys.argv[1:]))
