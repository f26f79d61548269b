"""Lowers embeddings, convolutions, pooling, BatchNorm and dropout to Braid's layers."""

from collections import Counter

from braid.exporter import nodes
from braid.exporter.errors import ExportError, mixed_samples
from braid.exporter.graph import Graph, Node, Parameter
from braid.exporter.samples import samples_first
from braid.exporter.sizes import SAMPLES, product


def _by_channel(values: Node, x: Node) -> Node:
    return nodes.reshape(values, (x.shape[1], *[1] * (len(x.shape) - 2)))


def _embedding(node: Node) -> Node | None:
    if node.args["scale_grad_by_freq"]:
        raise mixed_samples(node.origin)
    table = nodes.parameter_of(node.args["weight"])
    if table is None:
        node.args["sparse"] = False
        return None
    return nodes.like(
        node,
        "braid.embedding",
        input=node.args["indices"],
        weight=table,
        padding_index=node.args["padding_idx"],
    )


def _convolution(node: Node) -> Node | None:
    args = node.args
    x, filters = args["input"], nodes.parameter_of(args["weight"])
    if filters is None or len(x.shape) != 4 or x.shape[0] != SAMPLES or args["groups"] != 1:
        return None
    size, stride = filters.shape[-1], args["stride"][0]
    is_padded = args["padding"] == "same" or set(args["padding"]) == {size // 2}
    is_square = filters.shape[-2] == size and set(args["stride"]) == {stride} and set(args["dilation"]) == {1}
    if size % 2 == 0 or not is_padded or not is_square:
        return None
    y = nodes.like(node, "braid.convolution", input=x, weight=filters, stride=stride)
    return y if args["bias"] is None else nodes.binary("add", y, _by_channel(args["bias"], y))


def _max_pool(node: Node) -> Node | None:
    args, x = node.args, node.args["self"]
    window = {
        "size": args["kernel_size"],
        "stride": args["stride"] or args["kernel_size"],
        "padding": args["padding"],
    }
    if len(x.shape) != 4 or args["ceil_mode"] or set(args["dilation"]) != {1}:
        return None
    if x.shape[0] != SAMPLES or any(len(set(sides)) > 1 for sides in window.values()):
        return None
    return nodes.like(node, "braid.max_pool", input=x, **{name: sides[0] for name, sides in window.items()})


def _affine(y: Node, weight: Node | None, bias: Node | None) -> Node:
    for name, values in (("mul", weight), ("add", bias)):
        if values is not None:
            y = nodes.binary(name, y, _by_channel(values, y))
    return y


def _fixed_batch_norm(node: Node) -> Node:
    """One in eval mode, whose statistics are constants."""
    args, x = node.args, node.args["input"]
    deviation = nodes.unary("sqrt", nodes.binary("add", args["running_var"], args["eps"]))
    centered = nodes.binary("sub", x, _by_channel(args["running_mean"], x))
    return _affine(nodes.binary("div", centered, _by_channel(deviation, x)), args["weight"], args["bias"])


def _batch_norm(node: Node, graph: Graph) -> Node:
    args, x = node.args, node.args["input"]
    if not args["training"]:
        return _fixed_batch_norm(node)
    buffers = [args["running_mean"], args["running_var"]]
    moved = samples_first(x)
    if not all(getattr(each, "op", "") == "braid.constant" and graph.is_used_once(each) for each in buffers):
        raise ExportError(
            "a BatchNorm has no running statistics of its own, or is used twice",
            "Give each use a BatchNorm layer with track_running_stats=True, or use GroupNorm.",
            node.origin,
        )
    if moved is None or not isinstance(x.shape[1], int):
        raise mixed_samples(node.origin)
    # Any dimension that was merged with the samples joins the pixels.
    x, restore = moved
    channel = 1 + len(x.shape) - len(node.shape) if node.shape[0] != SAMPLES else 1
    y = nodes.transpose(x, 1, channel)
    images = y if len(y.shape) == 4 else nodes.reshape(y, (SAMPLES, y.shape[1], 1, product(y.shape[2:])))
    mean, variance = (
        Parameter(each.args["name"], each.shape, "statistic", momentum=args["momentum"]) for each in buffers
    )
    weight, bias = nodes.parameter_of(args["weight"]), nodes.parameter_of(args["bias"])
    is_affine = weight is not None and bias is not None
    normed = nodes.like(
        node,
        "braid.batch_norm",
        images.shape,
        input=images,
        weight=weight if is_affine else None,
        bias=bias if is_affine else None,
        mean=mean,
        variance=variance,
        epsilon=float(args["eps"]),
        relu=False,
    )
    result = restore(nodes.transpose(nodes.reshape(normed, y.shape), 1, channel))
    return result if is_affine else _affine(result, args["weight"], args["bias"])


def _dropout(node: Node) -> Node:
    x, rate = node.args["input"], float(node.args["p"])
    if rate == 1:
        return nodes.binary("mul", x, 0.0)
    if node.name == "feature_dropout":
        ones = nodes.full((*x.shape[:2], *[1] * (len(x.shape) - 2)), 1.0, x.dtype, node.origin)
        return nodes.binary("mul", x, _dropout(nodes.like(ones, "aten.dropout.default", input=ones, p=rate)))
    if not x.has_samples and not x.fields and all(isinstance(size, int) for size in x.shape):
        return nodes.like(node, "braid.shared_dropout", input=x, rate=rate, site="")
    moved = samples_first(x)
    if moved is None:
        raise ExportError(
            f"dropout is applied to a tensor of shape {list(x.shape)}, whose elements do not each belong to "
            "one sample, so its mask cannot be keyed by the sample",
            "Expand the tensor to the batch's size first.",
            node.origin,
        )
    rows, restore = moved
    return restore(
        nodes.like(
            node, "braid.dropout", rows.shape, input=rows, rate=rate, site="", split=None, residual=None
        )
    )


def lower_embeddings(graph: Graph) -> None:
    graph.rewrite(lambda node: _embedding(node) if node.op == "aten.embedding.default" else None)


def lower_layers(graph: Graph) -> None:
    """Attention must be lowered first, as its dropout is its own."""

    def lowered(node: Node) -> Node | None:
        if not node.is_aten:
            return None
        match node.name:
            case "conv2d":
                return _convolution(node)
            case "max_pool2d":
                return _max_pool(node)
            case "batch_norm":
                return _batch_norm(node, graph)
            case "dropout" | "feature_dropout":
                return _dropout(node)
        return None

    graph.rewrite(lowered)


def name_sites(graph: Graph) -> None:
    """Gives each dropout and attention a key of its own, from its submodule's name."""
    uses: Counter[str] = Counter()
    for node in graph.nodes:
        if "site" in node.args:
            module = node.origin.module
            node.args["site"] = f"{module}#{uses[module]}"
            uses[module] += 1
