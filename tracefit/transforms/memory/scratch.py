"""What a kernel allocates and frees again before it returns. The CPU rules follow measurements of torch's kernels."""

import math

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.executors.aten import kind_of, overload_of
from tracefit.executors.loss import chunked_loss
from tracefit.executors.split_loss import split_loss
from tracefit.ir import Fused, Scratch, Tensor, is_view, tag_of
from tracefit.transforms.memory.costs import PRODUCTS, Sizes

aten = torch.ops.aten

# These work on contiguous copies of their inputs.
_COPYING = {
    *(aten._softmax, aten._log_softmax, aten._softmax_backward_data, aten._log_softmax_backward_data),
    *(aten.native_layer_norm, aten.native_layer_norm_backward, aten.native_group_norm, aten.native_group_norm_backward),
    *(aten.embedding_dense_backward, aten.gelu, aten.gelu_backward, aten.max_pool2d_with_indices_backward),
}
# On the CPU, these first copy each input to the common dtype.
_PROMOTING = {aten.add, aten.sub, aten.mul, aten.div, aten.sum, aten.cumsum, aten.mean}
# These, and elementwise ops, allocate nothing but their results. Any op without a rule is allowed two temporaries.
_PLAIN = {
    *(
        aten.cat,
        aten.stack,
        aten.clone,
        aten._to_copy,
        aten.copy,
        aten.constant_pad_nd,
        aten.repeat,
        aten.tril,
        aten.triu,
    ),
    *(aten.slice_scatter, aten.select_scatter, aten.slice_backward, aten.select_backward, aten.masked_fill, aten.fill),
    *(aten.embedding, aten.index, aten.index_select, aten.gather, aten.scatter, aten.scatter_add, aten.index_add),
    *(aten.nll_loss_forward, aten.nll_loss_backward, aten.bernoulli, aten.native_dropout, aten.native_dropout_backward),
    *(
        aten._native_batch_norm_legit_functional,
        aten._native_batch_norm_legit_no_training,
        aten.max_pool2d_with_indices,
    ),
    *(
        aten.silu_backward,
        aten.threshold_backward,
        aten.tanh_backward,
        aten.sigmoid_backward,
        aten.amax,
        aten.any,
        aten.all,
    ),
}


def result_bytes(op: BoundSymbol, result: Tensor, sizes: Sizes) -> int:
    """The trace shows the last result of oneDNN's LSTM as empty. It holds the gates and states of every time step."""
    if kind_of(op) is aten.mkldnn_rnn_layer and result is op.output[3]:
        steps, batch, width = sizes.shape(op.args[0])
        return 18 * 4 * (steps + 1) * batch * (max(width, sizes.shape(op.output[0])[2]) + 16) + 2**15
    return sizes.bytes(result)


def scratch_bytes(op: BoundSymbol, sizes: Sizes) -> int:
    if known := tag_of(op, Scratch):
        return known.bytes
    if fused := tag_of(op, Fused):
        inner = sum(sizes.bytes(each.output) for each in fused.ops if not is_view(each))
        return inner - sum(map(sizes.bytes, op.flat_proxy_outs))
    if op.sym in (chunked_loss.symbol, split_loss.symbol):
        recipe, hidden, weight = op.args[:3]
        is_split = op.sym is split_loss.symbol
        return recipe.scratch_bytes(*sizes.shape(hidden), sizes.shape(weight)[1], hidden.torch_dtype, is_split)
    kind, tensors = kind_of(op), [each for each in op.flat_proxy_args if isinstance(each, Tensor)]
    if kind is None or not tensors:
        return 0
    if kind in (aten.convolution, aten.convolution_backward):
        return _convolution(op, sizes)
    if "scaled_dot_product" in op.sym.name:
        return _attention("backward" in op.sym.name, tensors, sizes)
    if kind in _COPYING:
        sums = 8 * torch.get_num_threads() * math.prod(op.args[2]) if kind is aten.native_layer_norm_backward else 0
        return sum(sizes.bytes(each) for each in tensors if not each.is_contiguous()) + (
            sums if isinstance(sums, int) else 0
        )
    if kind in PRODUCTS:
        return sum(sizes.bytes(each) for each in tensors if each.ndim == 2 and not each.is_matrix())
    if kind is aten._safe_softmax:
        return math.prod(sizes.shape(tensors[0]))
    if kind is aten.native_batch_norm_backward:
        return sizes.bytes(tensors[0])
    if kind in (aten.mkldnn_rnn_layer, aten.mkldnn_rnn_layer_backward):
        return 2 * sum(map(sizes.bytes, tensors)) + 13 * max(map(sizes.bytes, (tensors[0], op.flat_proxy_outs[0])))
    if kind in _PROMOTING and sizes.device.type == "cpu":
        widest = max(each.torch_dtype.itemsize for each in (op.output, *tensors))
        widest = max(widest, 4) if kind is aten.mean else widest
        return sum(math.prod(sizes.shape(each)) * widest for each in tensors if each.torch_dtype.itemsize < widest)
    is_factory = kind.__name__.endswith("_like") or kind.__name__.startswith("new_")
    if (
        is_factory
        or kind in _PLAIN
        or kind in _PROMOTING
        or torch.Tag.pointwise in getattr(overload_of(op), "tags", ())
    ):
        return 0
    return 2 * max(map(sizes.bytes, (*tensors, *op.flat_proxy_outs)))


def _attention(is_backward: bool, tensors: list[Tensor], sizes: Sizes) -> int:
    query, key = tensors[is_backward : is_backward + 2]
    if sizes.device.type != "cpu":
        return is_backward * 4 * math.prod(sizes.shape(query))  # The query's gradient is summed in float32.
    (*_, rows, width), columns = sizes.shape(query), sizes.shape(key)[-2]
    tile = min(rows, 256 if rows >= 768 else 64 if rows >= 192 else 32)
    per_thread = 4 * tile * (min(columns, 512) * (1 + is_backward) + width + 2)
    gradient = tensors[0]
    is_copied = (
        is_backward and gradient.ndim == 4 and gradient.strides[1] != gradient.shape[3] and gradient.shape[1] > 1
    )
    return torch.get_num_threads() * per_thread + is_copied * sizes.bytes(query)


def _convolution(op: BoundSymbol, sizes: Sizes) -> int:
    is_backward = kind_of(op) is aten.convolution_backward
    result, image, weight = op.args[:3] if is_backward else (op.output, *op.args[:2])
    stride, _, dilation, _, _, groups = op.args[3 + is_backward : 9 + is_backward]
    wants_image, wants_weight = op.args[-1][:2] if is_backward else (False, False)
    if sizes.device.type != "cpu" or not (isinstance(image, Tensor) and isinstance(weight, Tensor)):
        return sum(map(sizes.bytes, (image, weight, result)))  # cuDNN picks its own workspace; this is a guess.

    (batch, *_), (_, channels, *kernel) = sizes.shape(image), sizes.shape(weight)
    is_strided, is_pointwise = max(stride) > 1, max(*kernel, *stride, *dilation) == 1
    is_large = groups > 1 or min(kernel) > 3 or batch > 1 or math.prod(sizes.shape(image)) > 20480
    is_slow = not is_large or (is_pointwise and batch < 16 and torch.get_num_threads() == 1)
    if is_slow or image.torch_dtype is torch.float64 or not torch.backends.mkldnn.is_available():
        unfolded = sizes.bytes(result) // sizes.shape(result)[1] * channels * math.prod(kernel)
        return 0 if is_pointwise else unfolded

    # oneDNN copies each operand into a layout of its own, with the channels in blocks, and copies the result back.
    block = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
    x, y = (
        sizes.bytes(each) // sizes.shape(each)[1] * -(-sizes.shape(each)[1] // block) * block
        for each in (image, result)
    )
    w, x_copy = sizes.bytes(weight), x * (sizes.shape(image)[1] > 3)
    per_thread = torch.get_num_threads() * x // batch // 4 * (is_strided and max(kernel) == 1)
    y_more, x_more = y - sizes.bytes(result), x - sizes.bytes(image)
    if not is_backward:
        return max(x_copy + w + y_more, y) + per_thread
    if max(kernel) > 8:  # As in a patch embedding: each thread unfolds an image, and sums a gradient of its own.
        unfolded = sizes.bytes(result) // batch // sizes.shape(result)[1] * channels * math.prod(kernel)
        per_thread = (3 + torch.get_num_threads()) * w + torch.get_num_threads() * unfolded - min(w, y)
    for_image = max(y + w + x_more, x + is_strided * sizes.bytes(image)) - wants_weight * w
    return max(wants_image * for_image, wants_weight * max(x_copy + y, w * (2 - weight.is_contiguous()))) + per_thread
