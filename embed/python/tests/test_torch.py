"""PyTorch's tensors on the CPU. `scripts/test-python --torch` installs it."""

import pickle
import sys

import ml_dtypes
import numpy as np
import pytest
import views
from ranks import DEADLINE, LONG, STAGED, pattern, run, same

import nearwire


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    # Its thread pool does not survive a fork.
    torch.set_num_threads(1)
    return torch


def test_a_receive_is_a_write_in_place(ep, torch):
    weight, x = torch.ones(4, requires_grad=True), torch.full((4,), 2.0)
    loss = (weight * x).sum()
    ep.send(x, 0)
    loss.backward(retain_graph=True)
    ep.recv(x.detach(), timeout=0)
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()
    with torch.inference_mode():
        x = torch.zeros(4)
    ep.send(weight, 0)
    ep.recv(x, timeout=0)
    assert x.sum() == 4


@pytest.mark.parametrize("shape", [(), (0, 3), (256, 512)])
def test_alloc_gives_a_tensor_for_a_dtype_of_pytorch(ep, torch, shape):
    tensor = ep.alloc(shape, torch.bfloat16)
    assert (tensor.shape, tensor.dtype, tensor.any()) == (shape, torch.bfloat16, False)
    request = ep.isend(tensor.fill_(3), 0)
    ep.recv(out := torch.empty_like(tensor), timeout=DEADLINE)
    assert request.wait().nbytes == tensor.nbytes and torch.equal(out, tensor)


def sample(torch, shape, dtype):
    count = int(np.prod(shape))
    raw = torch.from_numpy(pattern(count * dtype.itemsize + 16))
    return (raw % 2 if dtype == torch.bool else raw)[16:].view(dtype).reshape(shape)


def bytes_of(torch, tensor):
    return tensor.reshape(-1).view(torch.uint8).numpy().tobytes()


def test_tensors_are_sent_and_filled_in_place(torch):
    def sender(ep):
        ep.send(sample(torch, (4, LONG), torch.bfloat16)[1], 1)
        ep.send(torch.nn.Parameter(torch.ones(3)), 1)

    def receiver(ep):
        out = torch.zeros(2, LONG, dtype=torch.bfloat16)
        assert ep.recv(out[1]).nbytes == 2 * LONG
        assert bytes_of(torch, out[1]) == bytes_of(torch, sample(torch, (4, LONG), out.dtype)[1])
        assert not out[0].any()
        weight = torch.nn.Parameter(torch.zeros(3))
        with pytest.raises(ValueError, match="requires grad"):
            ep.recv(weight)
        ep.recv(weight.detach())
        assert weight.tolist() == [1, 1, 1]

    run(sender, receiver)


def test_tensors_keep_their_library_shape_and_dtype(torch):
    names = ["bool", "uint8", "int64", "float16", "bfloat16", "complex64", "float8_e5m2"]
    shapes = [(), (0, 3), (2, 3), (300, 301)]
    cases = [(shape, getattr(torch, name)) for name in names for shape in shapes]
    model = torch.nn.Sequential(torch.nn.Linear(300, 200), torch.nn.BatchNorm1d(200))

    def sender(ep):
        ep.send_array([sample(torch, *case) for case in cases], 1)
        ep.send_array(model.state_dict(), 1)
        ep.send_array(np.ones(2, ml_dtypes.bfloat16), 1)

    def receiver(ep):
        for got, case in zip(ep.recv_array(), cases, strict=True):
            assert (type(got), got.shape, got.dtype) == (torch.Tensor, *case)
            assert bytes_of(torch, got) == bytes_of(torch, sample(torch, *case))
        torch.testing.assert_close(ep.recv_array(), dict(model.state_dict()), rtol=0, atol=0)
        got = ep.recv_array(device=torch.device("cpu"))
        assert (got.dtype, got.tolist()) == (torch.bfloat16, [1, 1])

    run(sender, receiver)


def test_a_receiver_without_torch_gets_numpy(torch):
    def receiver(ep):
        sys.modules["torch"] = None
        same(ep.recv_array(), np.ones(2, ml_dtypes.bfloat16))

    run(lambda ep: ep.send_array(torch.ones(2, dtype=torch.bfloat16), 1), receiver)


@pytest.mark.filterwarnings("ignore:.*experimental")
def test_every_dtype_arrives_and_crosses_to_numpy_where_that_has_it(torch, ep):
    dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    for dtype in dtypes:
        name = str(dtype).removeprefix("torch.")
        if name.startswith("q"):
            continue
        raw = torch.from_numpy(pattern(12 * dtype.itemsize) % 2)
        ep.send(raw.view(dtype), 0)
        ep.recv((out := torch.zeros_like(raw)).view(dtype))
        assert torch.equal(out, raw)
        values = [raw.view(dtype)]
        if hasattr(ml_dtypes, name) or hasattr(np, name):
            values.append(raw.numpy().view(name))
        ep.send_array(values, 0)
        for got in ep.recv_array(device=torch.device("cpu")):
            assert (got.dtype, bytes_of(torch, got)) == (dtype, raw.numpy().tobytes())


def test_tensors_that_are_not_their_bytes_are_refused(torch, ep):
    values = torch.ones(2, 3, dtype=torch.complex64)
    for tensor, words in [
        (values.conj(), "conjugate view"),
        (torch._neg_view(values), "negative view"),
        (values.to_sparse(), "sparse"),
        (torch.ones(2, device="meta"), "meta"),
    ]:
        for call in (ep.send, ep.recv, ep.send_array):
            with pytest.raises(ValueError, match=words):
                call(tensor, 0)


def test_views(torch):
    def rank(ep):
        place, rungs = views.in_torch("cpu"), {views.SHORT: "inline", views.LONG: "staged"}
        views.check_views(ep, place, rungs, steps=(1, 2))
        views.check_orders(ep, place, views.from_torch)
        views.check_orders(ep, views.in_place(np.asarray), views.from_torch, torch.device("cpu"))

    run(rank, rank, **STAGED)


def test_a_view_is_a_target_only_within_its_storage_and_without_overlap(torch, ep):
    ep.send(torch.ones(1).expand(4), 0)
    column = torch.zeros(4, 4)[:, 0]
    column.untyped_storage().resize_(48)
    for tensor, words in [(torch.zeros(1).expand(4), "overlaps"), (column, "outside its storage")]:
        with pytest.raises(ValueError, match=words):
            ep.recv(tensor)
        assert tensor._version == 0
    column.untyped_storage().resize_(52)
    ep.recv(column, timeout=0)
    assert column.tolist() == [1] * 4


def test_a_pending_request_keeps_the_storage(torch, ep):
    tensor = torch.from_numpy(pattern(64 * LONG)).clone()
    request = ep.isend(tensor, 0)
    tensor.data = torch.zeros(1, dtype=torch.uint8)
    ep.recv(out := np.zeros(64 * LONG, np.uint8))
    request.wait()
    same(out, pattern(64 * LONG))


def test_a_tensor_whose_storage_has_shrunk_is_refused(torch):
    def rank(ep):
        for nbytes in (0, 3996):
            tensor = torch.zeros(1000)[10:]
            tensor.untyped_storage().resize_(nbytes)
            for call in (ep.send, ep.recv, ep.send_array):
                with pytest.raises(ValueError, match="outside its storage"):
                    call(tensor, 0)

    run(rank)


def test_a_request_tells_of_a_storage_that_has_moved(torch, ep):
    tensor = torch.zeros(1000)
    request = ep.irecv(tensor)
    tensor.resize_(LONG)
    # It is empty, so the freed bytes are not touched.
    ep.send(b"", 0)
    with pytest.raises(nearwire.Error, match="storage was moved"):
        request.wait(60)


def test_an_optimiser_s_state_arrives(torch, ep):
    weight = torch.ones(4, requires_grad=True)
    optimiser = torch.optim.Adam([weight])
    weight.sum().backward()
    optimiser.step()
    ep.send_array(optimiser.state_dict(), 0)
    got = ep.recv_array(timeout=0)
    assert repr(got) == repr(optimiser.state_dict())
    optimiser.load_state_dict(got)


def test_out_fills_a_model_and_counts_as_a_write_in_place(torch, ep):
    theirs, ours = torch.nn.Linear(300, 200), torch.nn.Linear(300, 200)
    loss = ours(torch.ones(300, requires_grad=True)).sum()
    sending = ep.isend_array(dict(theirs.named_parameters()), 0)
    ep.recv_array(out=ours.state_dict(), timeout=60)
    sending.wait(60)
    assert torch.equal(ours.weight, theirs.weight) and torch.equal(ours.bias, theirs.bias)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_tensors_in_objects_arrive_as_pickle_would_deliver_them(torch, ep):
    grid = torch.arange(float(LONG)).reshape(1024, -1)
    values = [grid, grid.T, grid[3:9, ::2], torch.nn.Parameter(grid), grid.clone().requires_grad_()]
    values += [grid[:2].bfloat16(), torch.ones(2, dtype=torch.cfloat).conj()]
    values += [torch.empty(0), torch.eye(3).to_sparse(), torch.ones(2, device="meta")]
    values += [torch.nn.parameter.UninitializedBuffer(), torch.nn.Linear(2, 3)]
    for value in values:
        sending = ep.isend_object({"value": value}, 0)
        got, wanted = ep.recv_object(timeout=60)["value"], pickle.loads(pickle.dumps(value))
        sending.wait(60)
        assert (type(got), repr(got)) == (type(wanted), repr(wanted))
        if type(got) is torch.Tensor and not got.is_sparse:
            assert got.stride() == wanted.stride()
    # Views share their storage's part, and the newer dtypes have no typed storage.
    sending = ep.isend_object([grid[1], grid[2], grid[:1].to(torch.float8_e5m2)], 0)
    assert ep.recv_object(timeout=60)[2].dtype == torch.float8_e5m2
    assert sending.wait(60).nbytes < 2 * grid.nbytes


def test_a_tensor_of_a_subclass_is_refused(torch, ep):
    class Metres(torch.Tensor):
        pass

    with pytest.raises(TypeError, match="Metres is a subclass"):
        ep.send_array(torch.ones(1).as_subclass(Metres), 0)
