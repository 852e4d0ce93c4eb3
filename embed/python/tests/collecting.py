"""Every collective beside a plain reference, for any library and any way to make a call."""

import functools

import numpy as np

PATIENCE = 30
FOLDS = {
    "sum": np.add,
    "product": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "average": np.add,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "logical-and": np.logical_and,
    "logical-or": np.logical_or,
    "logical-xor": np.logical_xor,
}


class Host:
    def upload(self, array):
        return array.copy()

    def download(self, array):
        return array


def blocking(group):
    return lambda name, *args, **named: getattr(group, name)(*args, **named, timeout=PATIENCE)


def started(group):
    return lambda name, *args, **named: getattr(group, f"i{name}")(*args, **named).wait(PATIENCE)


def enqueued(link):
    def call(name, *args, **named):
        getattr(link, name)(*args, **named)
        link.synchronize(timeout=PATIENCE)

    return call


def values(rank, count, dtype="f4"):
    dtype, numbers = np.dtype(dtype), np.random.default_rng(rank).integers(0, 4, count)
    if dtype.kind == "c":
        return (numbers + 1j * numbers[::-1]).astype(dtype)
    return (
        numbers if dtype.kind in "bu" else numbers - 1 if dtype.kind == "i" else numbers / 3 - 0.5
    ).astype(dtype)


def reduced(terms, op="sum"):
    dtype = terms[0].dtype
    wide = "f4" if dtype.name in ("float16", "bfloat16") else dtype
    total = functools.reduce(FOLDS[op], [term.astype(wide) for term in terms])
    if op == "average":
        parts = total.view(total.real.dtype)
        total = (parts / parts.dtype.type(len(terms))).view(total.dtype)
    return (total != 0 if op.startswith("logical") else total).astype(dtype)


def expect(library, array, wanted, what):
    assert library.download(array).tobytes() == wanted.tobytes(), what


def check_patterns(member, call, library, count, uneven):
    """Each pattern in place and with `out=`. A rank's part has about `count` elements."""
    rank, ranks, root = member.rank, range(member.size), member.size - 1

    def check(name, arguments, source, wanted, in_place=None, **named):
        """`in_place` is the one buffer before and after. None is wanted of an unused target."""
        what = (name, count, uneven)
        buffer = library.upload(source)
        out = library.upload(blank := np.full_like(source if wanted is None else wanted, 77))
        call(name, buffer, *arguments, out=out, **named)
        expect(library, out, blank if wanted is None else wanted, what)
        expect(library, buffer, source, what)
        before, after = in_place or (source, source if wanted is None else wanted)
        named.pop("out_counts", None)
        call(name, buffer := library.upload(before), *arguments, **named)
        expect(library, buffer, after, (*what, "in place"))

    counts = [(it + 1) % 3 * count + it // 3 if uneven else count for it in ranks]
    cut = {"counts": counts if uneven else None}
    wholes = [values(it, sum(counts)) for it in ranks]
    own, total, start = wholes[rank], reduced(wholes), sum(counts[:rank])
    part = slice(start, start + counts[rank])

    def with_part(whole, of):
        whole = whole.copy()
        whole[part] = of[part]
        return whole

    call("barrier")
    check("broadcast", [root], own, wholes[root])
    check("reduce", [root], own, total if rank == root else None)
    check("allreduce", [], own, total)
    check("scan", [], own, reduced(wholes[: rank + 1]))
    check("exclusive_scan", [], own, reduced(wholes[:rank]) if rank else None)
    check("reduce_scatter", [], own, total[part], (own, with_part(own, total)), **cut)
    gathering = (with_part(np.zeros_like(total), total), total)
    check("allgather", [], total[part], total, gathering, **cut)
    if rank == root:
        check("gather", [root], total[part], total, gathering, **cut)
        check("scatter", [root], total, total[part], (total, total), **cut)
    else:
        check("gather", [root], total[part], None, **cut)
        check("scatter", [root], own[part], total[part], **cut)
    # In place, each pair swaps parts of one length.
    lengths = [(rank + it) % 3 * count if uneven else count for it in ranks]
    given = np.concatenate([values(100 * rank + it, lengths[it]) for it in ranks])
    taken = np.concatenate([values(100 * it + rank, lengths[it]) for it in ranks])
    cuts = {"counts": lengths, "out_counts": lengths} if uneven else {}
    check("alltoall", [], given, taken, **cuts)


def ops_of(dtype):
    kind = np.dtype(dtype).kind
    if kind in "biu":
        return [op for op in FOLDS if op != "average"]
    return ["sum", "product", "average"] + ["min", "max"] * (kind != "c")


def check_ops(member, call, library, dtypes):
    for dtype in dtypes:
        terms = [values(it, 67, dtype) for it in range(member.size)]
        for op in ops_of(dtype):
            call("allreduce", buffer := library.upload(terms[member.rank]), op)
            expect(library, buffer, reduced(terms, op), (dtype, op))


def check_views(member, call, library):
    grids = [values(it, 40 * 30).reshape(40, 30) for it in range(member.size)]
    grid, wanted = library.upload(grids[member.rank]), grids[member.rank].copy()
    call("allreduce", grid[1::2, 3:9])
    wanted[1::2, 3:9] = reduced(grids)[1::2, 3:9]
    call("broadcast", grid[:, 20], 0, out=grid[:, 25])
    wanted[:, 25] = grids[0][:, 20]
    expect(library, grid, wanted, "views")
    # A rank's own part of the target is its source.
    rows = library.upload(grids[member.rank][: member.size])
    call("allgather", rows[member.rank], out=rows)
    expect(library, rows, np.stack([it[at] for at, it in enumerate(grids)]), "aliased")
    rows = library.upload(grids[member.rank][: member.size])
    call("reduce_scatter", rows, out=rows[member.rank])
    expect(library, rows[member.rank], reduced(grids)[member.rank], "aliased")
    rows = library.upload(grids[member.rank][: member.size])
    call("alltoall", rows, out=rows)
    expect(library, rows, np.stack([it[member.rank] for it in grids]), "aliased")
