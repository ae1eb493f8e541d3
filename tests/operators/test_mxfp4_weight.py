import copy
import copyreg
import io
import pickle
import time

import pytest
import torch

from ntops_quant import Mxfp4Weight, pack_mxfp4_weight, unpack_mxfp4_weight
from tests.support import (
    DEVICE,
    E8M0,
    assert_same_bits,
    checkpoint,
    padded,
    randn,
    random_bytes,
    refused,
    transposed,
)


def holder(tensors):
    return torch.nn.ModuleDict({"down": pack_mxfp4_weight(*tensors)})


def assert_holds(weight, tensors):
    for got, want in zip(unpack_mxfp4_weight(weight), tensors, strict=True):
        assert torch.equal(got.cpu(), want.cpu())


@pytest.mark.parametrize(("n", "k"), [(1, 32), (16, 64), (50, 96), (130, 2880)])
@pytest.mark.parametrize("flat", [False, True])
def test_unpack_returns_the_checkpoint(n, k, flat):
    blocks, scales = checkpoint(3, n, k, 0, 256)

    if flat:
        blocks, scales = transposed(blocks.flatten(2)), scales.view(E8M0)

    weight = pack_mxfp4_weight(blocks, padded(scales))

    assert weight.shape == (3, n, k)

    for got, want in zip(unpack_mxfp4_weight(weight.to("cpu")), (blocks, scales), strict=True):
        assert_same_bits(got, want.cpu())


def test_packing_in_batches(monkeypatch):
    monkeypatch.setattr("ntops_quant.formats.runs._BYTES_AT_ONCE", 1024)
    blocks, scales = checkpoint(5, 16, 64, 120, 121)
    scales[0, 0, 0] = 90
    weight = pack_mxfp4_weight(blocks, scales)

    assert weight.spread == 30
    assert_same_bits(unpack_mxfp4_weight(weight)[0], blocks)


def test_weights_stay_four_bits():
    blocks, scales = checkpoint(1, 2880, 2880)

    assert pack_mxfp4_weight(blocks, scales).nbytes < 1.001 * (blocks.nbytes + scales.nbytes)


def test_it_moves_with_its_module_and_keeps_its_dtypes():
    tensors = checkpoint(2, 16, 64)
    module = holder([tensor.cpu() for tensor in tensors]).to(DEVICE, torch.float16)

    assert module.down.device.type == DEVICE.type
    assert_holds(module.down, tensors)
    assert module.down.to("meta").device.type == "meta"
    assert module.down.device.type == DEVICE.type
    assert module.to("meta").down.device.type == "meta"


@pytest.mark.parametrize("assign", [False, True])
def test_the_state_dict_is_the_checkpoint(assign):
    tensors = checkpoint(2, 16, 64, 10, 200)
    source, module = holder(tensors), holder(checkpoint(2, 16, 64))
    state, address = source.state_dict(), module.down.words.data_ptr()
    (module.to("meta") if assign else module).load_state_dict(state, assign=assign)

    assert list(state) == ["down.blocks", "down.scales"]
    assert all(map(torch.equal, state.values(), tensors))
    assert_holds(module.down, tensors)
    assert module.down.spread == source.down.spread > 64
    assert assign or module.down.words.data_ptr() == address


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"down.blocks": random_bytes(2, 16, 32)}, "Missing.*down.scales"),
        (holder(checkpoint(2, 32, 64)).state_dict(), r"\(2, 16, 64\); got \(2, 32, 64\)"),
    ],
)
def test_a_wrong_state_dict_changes_nothing(state, message):
    module = holder(tensors := checkpoint(2, 16, 64))

    with pytest.raises(RuntimeError, match=message):
        module.load_state_dict(state)

    assert_holds(module.down, tensors)


def test_copies_and_pickles():
    weight = pack_mxfp4_weight(*(tensors := checkpoint(2, 16, 64)))

    class FieldsAlone(pickle.Pickler):
        """Writes what the first release did."""

        def reducer_override(self, value):
            if value is not weight:
                return NotImplemented

            names = "words", "scales", "spread", "blocks_shape", "scales_dtype"
            fields = {name: getattr(value, name) for name in names} | {"tops": value.row_scales}

            return copyreg.__newobj__, (Mxfp4Weight,), fields

    FieldsAlone(stream := io.BytesIO()).dump(weight)

    for copied in (
        copy.deepcopy(weight),
        *map(pickle.loads, (stream.getvalue(), pickle.dumps(weight))),
    ):
        assert_holds(copied, tensors)


@pytest.mark.gpu
def test_packing_a_gpt_oss_120b_layer_is_quick_and_needs_little_scratch():
    layer = checkpoint(128, 5760, 2880), checkpoint(128, 2880, 2880)
    size = sum(tensor.nbytes for tensors in layer for tensor in tensors)
    pack_mxfp4_weight(*checkpoint(1, 16, 64))
    torch.cuda.reset_peak_memory_stats()
    before, start = torch.cuda.memory_allocated(), time.perf_counter()
    packed = [pack_mxfp4_weight(*tensors) for tensors in layer]
    seconds, peak = time.perf_counter() - start, torch.cuda.max_memory_allocated() - before
    print(
        f"Packed {size / 1e6:.0f} MB in {seconds:.2f} s, with a peak of {peak / 1e6:.0f} MB more."
    )

    assert sum(weight.nbytes for weight in packed) < 1.001 * size
    assert peak < 1.05 * size


@pytest.mark.parametrize(
    ("blocks", "scales", "message"),
    [
        (randn(2, 8, 32), random_bytes(2, 8, 2), "`blocks` must have dtype torch.uint8"),
        (random_bytes(2, 8, 24), random_bytes(2, 8, 2), "K a multiple of 32; got .2, 8, 24"),
        (random_bytes(8, 32), random_bytes(1, 8, 2), "`blocks` must have shape"),
        (random_bytes(0, 8, 32), random_bytes(0, 8, 2), "`blocks` must have shape"),
        (random_bytes(2, 8, 32), random_bytes(2, 2, 8), r"`scales` must have shape \(2, 8, 2\)"),
        (random_bytes(2, 8, 32), randn(2, 8, 2), "`scales` must have dtype"),
    ],
)
def test_bad_checkpoint(blocks, scales, message):
    with refused(message):
        pack_mxfp4_weight(blocks, scales)


@pytest.mark.parametrize("flat", [False, True])
def test_a_matrix_needs_no_axis_of_experts(flat):
    blocks, scales = (tensor[0] for tensor in checkpoint(1, 20, 32))
    tensors = blocks.flatten(1) if flat else blocks, scales
    weight = pack_mxfp4_weight(*tensors)

    assert weight.shape == Mxfp4Weight.from_tensors(*weight.as_tensors()).shape == (20, 32)
    assert_holds(weight, tensors)
