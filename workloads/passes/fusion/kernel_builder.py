"""A kernel under construction, built backwards from its store to its loads."""

from collections.abc import Sequence

from ....memory.info import Shape, dense_strides
from ...ir.dataflow import Node
from ...ir.primitives import Scalar
from ...ir.steps.fused_step import AffineAccess, Fused, Store, Value
from ...ir.steps.geometry import by_stride, counting, pick
from ..remapping import rewrite
from .index_maps import Index, IndexSpace
from .thresholds import MAX_BUFFERS, MAX_PARAMETERS, MAX_VALUES


class KernelBuilder:
    """Builds a kernel that stores the value in slot 0.

    A value's consumer reserves a slot for it, which is filled when lowering reaches that value.
    """

    def __init__(
        self, shape: Shape, target: AffineAccess, reduced: Sequence[int], position: int
    ) -> None:
        #: That of the node which it stores, in the order of the work.
        self.position = position
        self.space = IndexSpace(shape)
        self.target = target
        #: The identity index: that of a dense tensor with the space's shape.
        self.whole = Index(0, dense_strides(shape))
        self.stores = [Store(0, target)]
        self._values: dict[int, Value] = {}
        #: The number of distinct values so far, counting slots that are only reserved.
        self.size = 1
        self._slots = 1
        self._row = counting(shape, [axis for axis in range(len(shape)) if axis not in reduced])
        #: The nodes that the kernel loads, or may yet have to load.
        self._sources: set[Node] = set()
        self._scalars: set[Node] = set()

    @property
    def is_bare(self) -> bool:
        """Whether the kernel has no values so far but the one that it stores."""
        return self._slots == 1

    def reserve(self) -> int:
        self._slots += 1
        self.size += 1
        return self._slots - 1

    def fill(self, slots: Sequence[int], value: Value) -> None:
        for slot in slots:
            self._values[slot] = value

    def add(self, value: Value) -> int:
        slot = self.reserve()
        self._values[slot] = value
        return slot

    def has_room(self, operands: int, uses: int) -> bool:
        """Whether inlining a node at `uses` indices keeps the kernel within its size limits."""
        return (
            self.size + (operands + 1) * uses < MAX_VALUES
            and len(self._sources) + operands < MAX_BUFFERS
            and len(self._scalars) + len(self._sources) + operands <= MAX_PARAMETERS
        )

    def replace(self, node: Node, operands: Sequence[Node]) -> None:
        """Notes that `node` is inlined, and so needs no buffer, though its operands may."""
        self._sources.discard(node)
        for operand in operands:
            (self._scalars if isinstance(operand.workload, Scalar) else self._sources).add(operand)

    def finish(self) -> Fused:
        """Returns the kernel.

        It uses the program's buffer numbers, and has no buffer dtypes yet.
        """
        lengths, extend = self.space.lengths, self.space.extend
        row = extend(self._row)
        rows = [dimension for dimension in by_stride(row) if lengths[dimension] > 1]
        reduced = [
            dimension
            for dimension in by_stride(extend(self.whole.strides))
            if lengths[dimension] > 1 and not row[dimension]
        ]
        order = rows + reduced

        def arrange(access: AffineAccess) -> AffineAccess:
            return AffineAccess(access.buffer, access.offset, pick(extend(access.strides), order))

        values = [self._values[slot] for slot in range(self._slots)]
        values, stores = rewrite(values, self.stores, arrange)
        return Fused(pick(lengths, order), len(reduced), values, stores, (), ())
