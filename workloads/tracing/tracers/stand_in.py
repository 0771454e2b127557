"""The base of tracers and proxies, which lets one become the other where the body holds it."""

from typing import Any

_set_class = object.__dict__["__class__"].__set__


def hide_what_scalars_lack(self: Any, name: str) -> Any:
    """`__getattribute__` for a scalar's stand-in, whose class serves every dtype."""
    if name in ("__iter__", "__index__"):
        getattr(self.__class__, name)
    return object.__getattribute__(self, name)


class StandIn:
    """No subclass adds a slot, as Python changes an object's class only within one layout."""

    __slots__ = (
        "__weakref__",
        "_node",
        "_source",
        "_writes",
        "node",
        "parent",
        "recording",
        "spec",
        "value",
    )

    value: Any

    def become(self, kind: "type[StandIn]") -> None:
        _set_class(self, kind)

    def stand_for(self, kind: "type[StandIn]", value: Any) -> None:
        """Becomes a proxy of that kind, and lets go of the recording."""
        self.value = value
        for name in ("_node", "_source", "parent", "recording", "spec", "node"):
            StandIn.__dict__[name].__set__(self, None)
        _set_class(self, kind)
