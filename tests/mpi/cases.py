"""Which check runs on which MPI. A case's name is words joined by colons."""

from functools import partial

import installer
import launches
import layer
import rules
import suites

_OPEN_MPI = [(name, route) for name in ("openmpi4", "openmpi5") for route in ("btl", "ofi")]
_ROUTES = [*_OPEN_MPI, ("mpich", "ofi"), ("intel", "ofi")]
_LAYERED = ["openmpi4:btl", "openmpi4:ofi", "mpich:ofi"]

_MPI4PY = {
    "p2p": ["p2p_buf", "p2p_buf_matched", "p2p_obj", "p2p_obj_matched"],
    "collective": ["cco_buf", "cco_nb_buf", "cco_vec", "cco_nb_vec", "cco_obj"],
    "rma": ["rma", "rma_nb"],
}
_MPI4PY_ON_GPU = {
    "p2p": ["p2p_buf", "p2p_buf_matched"],
    "collective": ["cco_buf", "cco_nb_buf", "cco_vec", "cco_nb_vec", "cco_ngh_buf"],
    "inter": ["cco_buf_inter", "cco_vec_inter"],
}
_QUICK_MPI4PY = [
    "test_p2p_buf.TestP2PBufWorld.*",
    "test_p2p_buf_matched.TestP2PMatchedWorld.*",
    "test_p2p_obj.TestP2PObjWorld.*",
    "test_cco_obj.TestCCOObjWorld.*",
    "test_rma.TestRMAWorld.testPutGet",
]


def every_case():
    cases = {}
    for name, route in [*_ROUTES, ("openmpi-wheel", "ofi")]:
        cases[f"launch:{name}:{route}:plain"] = partial(launches.plain, name, route)
        cases[f"launch:{name}:{route}:printed"] = partial(launches.printed, name, route)
        cases[f"launch:{name}:{route}:broken"] = partial(launches.broken_plugin, name, route)
    for name in ("openmpi4", "openmpi5"):
        cases[f"launch:{name}:btl:settings"] = partial(launches.users_settings, name)
    cases["launch:openmpi4:btl:other"] = launches.other_launcher
    cases["launch:openmpi5:btl:ipv6"] = partial(launches.with_ipv6, "openmpi5")
    cases["launch:mpich:ofi:devices"] = launches.device_pointers
    cases["launch:openmpi-wheel:default"] = partial(launches.plain, "openmpi-wheel", None)
    for name, route, cause in [("openmpi-wheel", "btl", "dlopen"), ("mpich-ch3", "ofi", "ch4:ofi")]:
        cases[f"launch:{name}:refused"] = partial(launches.refused, name, route, f"without {cause}")

    for name, route in _ROUTES:
        for rule in rules.LEAST:
            cases[f"rules:{name}:{route}:{rule}"] = partial(rules.check, name, route, rule)
        # On this rung, no message moves without its sender.
        for rule in ("cancel_arrived", "freed_send"):
            case = partial(rules.check, name, route, rule, NEARWIRE_RUNGS="staged")
            cases[f"rules:{name}:{route}:{rule}:staged"] = case

    for name, route in _ROUTES:
        for kind, parts in [("host", layer.HOST), ("sim", layer.GPU)]:
            for part in parts:
                case = partial(layer.check, name, route, 2 if part == "messages" else 3, kind, part)
                cases[f"layer:{name}:{route}:{kind}:{part}"] = case
        cases[f"layer:{name}:{route}:tool"] = partial(layer.other_tool, name, route)
        cases[f"layer:{name}:{route}:killed"] = partial(layer.killed, name, route)
        # Intel's wheel has no Fortran modules.
        for interface in ["mpif"] if name == "intel" else ["mpif", "f08"]:
            case = partial(layer.fortran, name.replace("mpich", "mpich-conda"), route, interface)
            cases[f"layer:{name}:{route}:fortran:{interface}"] = case
        cases[f"layer:{name}:doctor"] = partial(layer.doctor, name)
    cases["layer:mpich:ofi:left-out"] = layer.left_out
    cases["layer:mpich:ofi:unknown"] = layer.unknown_mpi

    for name, version in [("openmpi4", "4.1"), ("openmpi5", "5.0")]:
        cases[f"layouts:{name}:btl"] = partial(suites.layouts, version)
        cases[f"two-hosts:{name}:btl"] = partial(suites.two_hosts, name)
    cases["own:openmpi5:btl"] = suites.btl_tests
    for name, route in _OPEN_MPI:
        cases[f"netpipe:{name}:{route}"] = partial(suites.netpipe, name, route, 8 << 20)
        cases[f"lammps:{name}:{route}"] = partial(suites.lammps, name, route)
    for ranks in (2, 4):
        for name in ("intel", "mpich"):
            cases[f"imb:{name}:ofi:n{ranks}"] = partial(suites.imb, name, ranks)
    for ranks in (2, 3, 4):
        for name, route in _ROUTES:
            for part, modules in _MPI4PY.items():
                patterns = [f"test_{module}.*" for module in modules]
                case = partial(suites.mpi4py, name, route, ranks, patterns)
                cases[f"mpi4py:{name}:{route}:n{ranks}:{part}"] = case
    for name, route in _ROUTES:
        for part, modules in _MPI4PY_ON_GPU.items():
            patterns = [f"test_{module}.*" for module in modules]
            case = partial(suites.mpi4py_on_gpu, name, route, 2, patterns)
            cases[f"mpi4py:{name}:{route}:sim:{part}"] = case
    return cases


def quick_cases():
    every = every_case()
    names = [
        "launch:openmpi4:btl:printed",
        "launch:openmpi4:btl:broken",
        "launch:openmpi4:btl:settings",
        "launch:openmpi4:btl:other",
        "launch:openmpi4:ofi:plain",
        "launch:mpich:ofi:printed",
        "launch:mpich:ofi:broken",
        "launch:mpich:ofi:devices",
        "rules:openmpi4:btl:truncated",
        "rules:openmpi4:btl:accumulates",
        "rules:openmpi4:ofi:accumulates",
        "rules:openmpi4:btl:swaps",
        "rules:openmpi4:ofi:swaps",
        *(name for name in every if name.startswith("rules:mpich:")),
        *(f"layer:mpich:ofi:{it}" for it in ("host:messages", "host:threads", "tool", "unknown")),
        *(f"layer:{it}:sim:{part}" for it in _LAYERED for part in ("collectives", "messages")),
        "layer:openmpi4:btl:host:collectives",
        "layer:openmpi4:ofi:host:messages",
        "layer:openmpi4:btl:fortran:f08",
        "layer:openmpi4:doctor",
        "mpi4py:openmpi4:ofi:sim:p2p",
        "mpi4py:mpich:ofi:sim:collective",
    ]
    # Open MPI 5 comes from conda-forge.
    if installer.HAS_CONDA:
        names += ["launch:openmpi5:btl:ipv6"]
        names += [f"rules:openmpi5:btl:{rule}" for rule in ("truncated", "accumulates")]
    cases = {name: every[name] for name in names}
    for route in ("btl", "ofi"):
        cases[f"netpipe:openmpi4:{route}"] = partial(suites.netpipe, "openmpi4", route, 1 << 20)
    for name, route, ranks in [("openmpi4", "btl", 3), ("openmpi4", "ofi", 2), ("mpich", "ofi", 3)]:
        case = partial(suites.mpi4py, name, route, ranks, _QUICK_MPI4PY)
        cases[f"mpi4py:{name}:{route}:n{ranks}"] = case
    return cases
