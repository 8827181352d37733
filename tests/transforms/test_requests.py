import pytest
import thunder
import torch
from thunder.core.transform_common import Transform
from torch import nn

from tests.models import mlp
from tests.parity import jit, rows
from tracefit import FSDP, Fit, Float8Gather, Materialize, Offload, Rematerialize, TracefitError, explain, meta_init

BAD = {
    "param_dtype must be.*Float8Gather": lambda: FSDP(param_dtype=torch.float8_e4m3fn),
    "reduce_dtype must be": lambda: FSDP(reduce_dtype="float32"),
    "an instance of a tracefit.Gather": lambda: FSDP(gather=Float8Gather),
    "No parameter matches .typo": lambda: jit(mlp(), FSDP(gather=Float8Gather(["0.*", "typo"]))),
    "applies to none": lambda: jit(mlp(), FSDP(gather=Float8Gather("*.bias"))),
    "must be a DeviceMesh": lambda: FSDP(2),
    "True or False": lambda: FSDP(reshard_after_forward=2),
    "an instance of Linear": lambda: Rematerialize(nn.Linear(1, 1)),
    "is empty": lambda: Rematerialize([]),
    "takes operators": lambda: Rematerialize(keep=["mm"]),
    "never appears in a trace": lambda: Rematerialize(keep=[torch.ops.aten.linear.default]),
    "not a dict": lambda: Materialize({}),
    "would save nothing.*offload_to": lambda: jit(mlp(), Fit(1, offload_to="cpu")),
    "would save nothing.*Offload": lambda: jit(mlp(), Offload()),
    "takes a folder": lambda: Offload(to=""),
    "pinned_limit is a number of bytes": lambda: Offload(pinned_limit="-1"),
    "`parameters` must be": lambda: Offload(parameters="*.weight"),
    "different pinned limits": lambda: jit(mlp(), Offload("0", pinned_limit=0), Offload("1", pinned_limit="1GB")),
    "is a class such as": lambda: Fit(1, optimizer=torch.optim.SGD(mlp().parameters())),
    "cannot try out": lambda: jit(mlp(), Fit(1, optimizer=torch.optim.LBFGS)),
    "more than one Fit": lambda: jit(mlp(), Fit(1), Fit(2)),
    "no plan yet": lambda: explain(jit(mlp())),
    "explain takes a model": lambda: explain(mlp()),
    "takes globs": lambda: Materialize(allow_missing=[nn.Linear]),
    "seed must be": lambda: Materialize(seed=0.5),
    "cannot use the device": lambda: Materialize("x", device="gpu"),
    "more than one FSDP": lambda: jit(mlp(), FSDP(), FSDP()),
    "different `keep`": lambda: jit(mlp(), Rematerialize(), Rematerialize("0", keep=torch.ops.aten.mm)),
    r"Write Transform\(": lambda: jit(mlp(), Rematerialize(), Transform),
    "jitted module": lambda: jit(jit(mlp())),
    "no shape yet": lambda: jit(nn.Sequential(nn.LazyLinear(4))),
    "refers to none yet": lambda: thunder.jit(lambda x: x + 1, transforms=[FSDP()]),
    "thunder.jit's cache": lambda: thunder.jit(mlp(), transforms=[FSDP()], cache="no caching"),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_request_is_refused(message):
    with pytest.raises(TracefitError, match=message):
        BAD[message]()


def test_a_meta_model_needs_materialize():
    with meta_init():
        model = mlp()
    with pytest.raises(TracefitError, match="Add Materialize"):
        jit(model)


def test_a_request_serves_several_models():
    request = Rematerialize()
    assert [jit(mlp(width=width), request)(rows(width=width)).size(1) for width in (4, 8)] == [4, 8]
