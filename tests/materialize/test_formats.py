import json
import os
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from tests.materialize.loading import assert_equal, count_reads, loaded
from tests.models import mlp
from tests.ranks import on_ranks
from tracefit import FSDP, TracefitError, full_state_dict
from tracefit.materialize.formats import safetensor, stored
from tracefit.materialize.formats.files import open_checkpoint

ZIP_AND_LEGACY = pytest.mark.parametrize("zipped", [True, False])


@ZIP_AND_LEGACY
@pytest.mark.parametrize("name", ["pytorch_model.bin", "weights.pt"])
def test_torch_files(name, zipped, tmp_path):
    torch.save(mlp().state_dict(), tmp_path / name, _use_new_zipfile_serialization=zipped)
    torch.save({"lr": 1}, tmp_path / "training_args.bin")
    for checkpoint in (tmp_path, tmp_path / name):
        assert_equal(full_state_dict(loaded(mlp, checkpoint)), mlp().state_dict())


def test_a_training_scripts_file(tmp_path):
    torch.save({"epoch": 3, "state_dict": dict(mlp().named_parameters()), "losses": [torch.ones(1)]}, tmp_path / "a.pt")
    assert_equal(full_state_dict(loaded(mlp, tmp_path / "a.pt")), mlp().state_dict())


@pytest.mark.parametrize("has_index", [True, False])
@on_ranks(2)
def test_several_files_of_which_a_rank_reads_its_rows(has_index, tmp_path):
    state = mlp().state_dict()
    weight_map = {key: f"part-{key[0]}.bin" for key in state}
    if dist.get_rank() == 0:
        for file in set(weight_map.values()):
            part = {key: value for key, value in state.items() if weight_map[key] == file}
            torch.save(part, tmp_path / file, _use_new_zipfile_serialization="0" in file)
        if has_index:
            (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    dist.barrier()
    read = count_reads()
    assert_equal(full_state_dict(loaded(mlp, tmp_path, FSDP())), state)
    assert 2 * sum(read) == sum(each.nbytes for each in state.values())


VIEWS = [
    lambda x: x,
    lambda x: x.permute(2, 0, 1),
    lambda x: x[1:, ::2, 1],
    lambda x: x[0, 0, 0],
    lambda x: x[:, :1].expand(-1, 3, -1),
    lambda x: x[0].expand(4, -1, -1),
    lambda x: x[:0],
]


@given(st.tuples(*[st.integers(2, 6)] * 3), st.sampled_from(VIEWS), st.booleans(), st.data())
def test_any_box_of_any_view(tmp_path_factory, shape, view, zipped, data):
    path = tmp_path_factory.mktemp("view") / "a.pt"
    tensor = view(torch.randn(shape).bfloat16())
    torch.save({"other": torch.ones(3), "tensor": tensor}, path, _use_new_zipfile_serialization=zipped)
    box = tuple(range(size)[data.draw(st.slices(size).filter(lambda s: s.step in (None, 1)))] for size in tensor.shape)
    dtype = data.draw(st.sampled_from([torch.bfloat16, torch.float32]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stored, "_CHUNK_BYTES", data.draw(st.integers(1, 200)))
        patch.setattr(stored, "_RUN_BYTES", data.draw(st.sampled_from([1, 100])))
        actual = open_checkpoint(path).tensors["tensor"].read(box, dtype, "cpu")
    assert_equal(actual, tensor[tuple(slice(each.start, each.stop) for each in box)].to(dtype))


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("kind", ["zip", "legacy", "bare", ".metadata"])
def test_a_pickle_never_runs_code(kind, tmp_path):
    value = {"weight": MakesAFolder(tmp_path / "ran")}
    if kind in ("zip", "legacy"):
        torch.save(value, tmp_path / "a.bin", _use_new_zipfile_serialization=kind == "zip")
    else:
        (tmp_path / ("a.bin" if kind == "bare" else kind)).write_bytes(pickle.dumps(value, 2))
    with pytest.raises(TracefitError, match=r"would run code.*mkdir"):
        loaded(mlp, tmp_path)
    assert not (tmp_path / "ran").exists()


@ZIP_AND_LEGACY
@pytest.mark.parametrize("kept", [0, 0.01, 0.3, 0.99])
def test_a_truncated_file(zipped, kept, tmp_path):
    torch.save(mlp().state_dict(), tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    os.truncate(tmp_path / "a.pt", int(kept * (tmp_path / "a.pt").stat().st_size))
    with pytest.raises(TracefitError, match=r"a\.pt is damaged"):
        loaded(mlp, tmp_path)


def test_a_file_of_meta_tensors(tmp_path):
    torch.save(mlp().to("meta").state_dict(), tmp_path / "a.pt")
    with pytest.raises(TracefitError, match="not a plain dense tensor with data"):
        loaded(mlp, tmp_path)


@on_ranks(3)
def test_a_distributed_checkpoint_that_was_split_by_columns(tmp_path):
    mesh, state = init_device_mesh("cpu", (3,)), mlp().state_dict()
    shards = {key: distribute_tensor(value, mesh, [Shard(value.dim() - 1)]) for key, value in state.items()}
    dcp.save({"app": {"model": shards, "step": 3}}, checkpoint_id=tmp_path)
    read = count_reads()
    jitted = loaded(mlp, tmp_path, FSDP())
    assert sum(read) == sum(each.to_local().nbytes for each in jitted.parameters())
    assert_equal(full_state_dict(jitted), state)

    dist.barrier()
    if dist.get_rank() == 0:
        (tmp_path / "__2_0.distcp").unlink()
    dist.barrier()
    with pytest.raises(TracefitError, match=r"0\.0\.weight cannot be loaded.*__2_0\.distcp"):
        loaded(mlp, tmp_path, FSDP())


def test_the_writer_starts_a_new_file_when_one_is_full(tmp_path, monkeypatch):
    monkeypatch.setattr(safetensor, "MOST_FILE_BYTES", 40_000)
    dtypes = [torch.bool, torch.bfloat16, torch.float32, torch.int64]
    tensors = {f"layer ü {index}": torch.randn(index % 5).to(dtypes[index % 4]) for index in range(1500)}
    tensors |= {"scalar": torch.tensor(3), "large": torch.randn(100, 100).T, "larger": torch.randn(200, 100)}
    writer = safetensor.Writer(tmp_path)
    for key, tensor in tensors.items():
        writer.add(key, tensor)
    writer.close()
    weight_map = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    files = {name: load_file(tmp_path / name) for name in set(weight_map.values())}
    assert len(files) > 3
    assert_equal({key: files[name][key] for key, name in weight_map.items()}, tensors)
