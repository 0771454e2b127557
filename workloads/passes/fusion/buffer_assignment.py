"""Which buffer holds each tensor that is stored."""

from collections.abc import Sequence

from ....errors import ValidationError
from ....memory.info import Strides, TensorInfo, dense_strides
from ...ir.dataflow import Dataflow, Node
from ...ir.extern import Custom, Result
from ...ir.loop import ESCAPED, Carried, Loop
from ...ir.primitives import Input, Reshape, View
from ...ir.steps.fused_step import TINY, AffineAccess
from ...ir.steps.program import Buffer
from .index_maps import Index, IndexSpace, Layout


class BufferAssignment:
    """Maps each stored node to a buffer that holds it in C order, perhaps under another shape."""

    def __init__(
        self, dataflow: Dataflow, order: Sequence[Node], layouts: Sequence[Strides | None]
    ) -> None:
        infos = (*dataflow.inputs, *(root.info for root in dataflow.roots))
        self.buffers = [Buffer(info, strides) for info, strides in zip(infos, layouts, strict=True)]
        self._locations: dict[Node, int] = {}
        # Nodes whose buffers must have their exact shape, because a custom workload sees it.
        shaped: set[Node] = set()
        for node in order:
            if isinstance(node.workload, Input) and layouts[node.workload.index] is None:
                self._locations[node] = node.workload.index
            elif isinstance(node.workload, Custom | Loop):
                shaped.update(node.operands)
            elif isinstance(node.workload, Result):
                shaped.add(node)
            elif isinstance(node.workload, Carried):
                raise ValidationError(ESCAPED)

        #: The output buffer that a node should be stored in, so that no copy is needed.
        self._offers: dict[Node, int] = {}
        for buffer, root in enumerate(dataflow.roots, len(dataflow.inputs)):
            node = root
            while isinstance(node.workload, Reshape) and node not in shaped:
                node = node.operands[0]
            if layouts[buffer] is None and (node not in shaped or node.info == root.info):
                self._offers.setdefault(node, buffer)

    def __contains__(self, node: Node) -> bool:
        return node in self._locations

    def of(self, node: Node) -> int:
        """The node's buffer. The first call assigns one, and so marks the node as stored."""
        if node not in self._locations:
            offer = self._offers.get(node)
            self._locations[node] = self.add(node.info) if offer is None else offer
        return self._locations[node]

    def add(self, info: TensorInfo) -> int:
        self.buffers.append(Buffer(info))
        return len(self.buffers) - 1

    def whole(self, buffer: int) -> AffineAccess:
        """The access that visits each element of a buffer, over the buffer's own shape."""
        info, strides = self.buffers[buffer].info, self.buffers[buffer].strides
        return AffineAccess(buffer, 0, dense_strides(info.shape) if strides is None else strides)

    def dense(self, node: Node) -> int:
        """A buffer with the node's elements in C order."""
        while isinstance(node.workload, Reshape):
            node = node.operands[0]
        return self.of(node)

    def strided(self, node: Node) -> AffineAccess:
        """An access to the node's elements, looking through views to the buffer behind them."""
        space, index = IndexSpace(node.info.shape), Index(0, dense_strides(node.info.shape))
        while node not in self._locations and isinstance(node.workload, Reshape | View | Input):
            if not isinstance(node.workload, Reshape):
                followed = space.follow(index, self.layout(node), split=False)
                if followed is None:
                    break
                index = followed
            if isinstance(node.workload, Input):
                return AffineAccess(node.workload.index, *index)
            node = node.operands[0]
        return AffineAccess(self.of(node), *index)

    def gathered(self, take: Node, axis: int) -> AffineAccess:
        """As `strided`, for a gather's data. If all of that is read, it isn't left transposed."""
        data = take.operands[0]
        access, shape = self.strided(data), data.info.shape
        is_transposed = shape[-1] > TINY and 0 < abs(access.strides[axis]) < abs(access.strides[-1])
        is_view = not isinstance(data.workload, Input)
        if is_transposed and is_view and take.info.size > data.info.size:
            return AffineAccess(self.of(data), 0, dense_strides(shape))
        return access

    def layout(self, node: Node) -> Layout:
        """The layout of a view within its operand, or of an input within its buffer."""
        view = node.workload
        if isinstance(view, Input):
            return Layout.of(node.info.shape, 0, self.whole(view.index).strides)
        assert isinstance(view, View)
        dense = dense_strides(node.operands[0].info.shape)
        offset = sum(start * stride for start, stride in zip(view.starts, dense, strict=True))
        strides = [
            0 if axis is None else step * dense[axis]
            for axis, step in zip(view.axes, view.steps, strict=True)
        ]
        return Layout.of(view.shape, offset, tuple(strides))
