"""Containers that a `collate_fn` may return. Each comes as a function that wraps a value, and one that unwraps it."""

from collections import ChainMap, OrderedDict, UserDict, UserList, defaultdict, deque, namedtuple
from collections.abc import MutableMapping
from dataclasses import dataclass
from operator import attrgetter, itemgetter
from types import MappingProxyType, SimpleNamespace

Pair = namedtuple("Pair", "x name")


class Wrapper(MutableMapping):
    def __init__(self, inner):
        self._inner = inner

    def __getitem__(self, key):
        return self._inner[key]

    def __setitem__(self, key, value):
        self._inner[key] = value

    def __delitem__(self, key):
        del self._inner[key]

    def __iter__(self):
        return iter(self._inner)

    def __len__(self):
        return len(self._inner)


class ForwardingWrapper(Wrapper):
    def __getattr__(self, name):
        return self._inner[name]


class AttributeDict(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


@dataclass(frozen=True, slots=True)
class Frozen:
    x: object


class Plain:
    def __init__(self, x):
        self.x = x
        self.itself = self


by_key = itemgetter("x")
by_position = itemgetter(0)
by_name = attrgetter("x")

CONTAINERS = {
    "alone": (lambda x: x, lambda x: x),
    "wrapper": (lambda x: Wrapper({"x": x}), by_key),
    "wrapper of a wrapper": (lambda x: Wrapper(Wrapper({"x": x})), by_key),
    "forwarding wrapper": (lambda x: ForwardingWrapper({"x": x}), by_name),
    "UserDict": (lambda x: UserDict(x=x), by_key),
    "ChainMap": (lambda x: ChainMap({}, {"x": x}), by_key),
    "OrderedDict": (lambda x: OrderedDict(x=x), by_key),
    "defaultdict": (lambda x: defaultdict(list, x=x), by_key),
    "attribute dict": (lambda x: AttributeDict(x=x), by_name),
    "mapping proxy": (lambda x: MappingProxyType({"x": x}), by_key),
    "UserList": (lambda x: UserList([x]), by_position),
    "deque": (lambda x: deque([x]), by_position),
    "named tuple": (lambda x: Pair(x, "name"), by_name),
    "dataclass": (Frozen, by_name),
    "namespace": (lambda x: SimpleNamespace(x=x), by_name),
    "plain object": (Plain, by_name),
}
