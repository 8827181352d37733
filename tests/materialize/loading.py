import torch

from tests.parity import jit
from tracefit import Materialize, meta_init
from tracefit.materialize import checks
from tracefit.materialize.formats import stored


def on_meta(make, *args, **kwargs):
    with meta_init():
        return make(*args, **kwargs)


def loaded(make, checkpoint=None, *transforms, **options):
    return jit(on_meta(make), Materialize(checkpoint, device="cpu", **options), *transforms)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def count_reads():
    """From now on, this process notes the size of each read of tensor data, apart from the digest's samples.

    For ranks, which are thrown away.
    """
    sizes, read = [], stored._read
    stored._read = lambda memory, *place: (sizes.append(memory.nbytes), read(memory, *place))
    sample = checks.sample_of

    def sample_unnoted(*args):
        count, digest = len(sizes), sample(*args)
        del sizes[count:]
        return digest

    checks.sample_of = sample_unnoted
    return sizes
