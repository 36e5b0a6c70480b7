"""Calls from tests in one interpreter to a program in another.

The two share no memory, so a program cannot read or change its tests, or the builtins that they use. Requests
and replies are JSON. Plain data is copied, and arrives as the tests' own ints, lists and dicts, whatever
subclass the program returned. Any other object stays with the program, and the tests get a `Remote` for it,
which equals nothing but itself.
"""

import builtins
import json
import marshal
import operator
import types
from collections import deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Any

# For each type that is copied: how to turn a value into a list of simpler values, and that list back.
_COPIED: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    **{kind: (list, kind) for kind in (tuple, set, frozenset, deque, bytes, bytearray)},
    dict: (lambda value: map(list, value.items()), dict),
    complex: (lambda value: [value.real, value.imag], lambda parts: complex(*parts)),
    range: (lambda value: [value.start, value.stop, value.step], lambda parts: range(*parts)),
    timedelta: (
        lambda value: [value.days, value.seconds, value.microseconds],
        lambda parts: timedelta(*parts),
    ),
    Fraction: (lambda value: [str(value)], lambda parts: Fraction(*parts)),
    Decimal: (lambda value: [str(value)], lambda parts: Decimal(*parts)),
    datetime: (lambda value: [value.isoformat()], lambda parts: datetime.fromisoformat(*parts)),
    date: (lambda value: [value.isoformat()], lambda parts: date.fromisoformat(*parts)),
    time: (lambda value: [value.isoformat()], lambda parts: time.fromisoformat(*parts)),
}
_BY_NAME = {kind.__name__: kind for kind in (int, float, str, bool, list, *_COPIED)}
_OPERATIONS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (getattr, setattr, iter, next, len, bool, str, operator.getitem, operator.call)
}


class _Side:
    """Encodes and decodes values for one interpreter.

    `classes` are those that the tests define, such as a list node. Their instances are copied field by field,
    into the receiver's own class of that name.
    """

    def __init__(self, namespace: dict[str, Any], classes: list[str]) -> None:
        self.namespace, self.classes = namespace, classes

    def encode(self, value: Any) -> Any:
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, list):
            return list(map(self.encode, value))
        for kind, (to_parts, _) in _COPIED.items():
            if isinstance(value, kind):
                return {"copy": [kind.__name__, list(map(self.encode, to_parts(value)))]}
        if isinstance(value, type) and value in _BY_NAME.values():
            return {"type": value.__name__}
        if type(value).__name__ in self.classes:
            return {"instance": [type(value).__name__, self.encode(vars(value))]}
        return self.encode_other(value)

    def decode(self, encoded: Any) -> Any:
        match encoded:
            case list():
                return list(map(self.decode, encoded))
            case {"copy": [name, parts]}:
                return _COPIED[_BY_NAME[name]][1](self.decode(parts))
            case {"type": name}:
                return _BY_NAME[name]
            case {"instance": [name, fields]} if name in self.classes:
                kind = self.namespace.get(name) or type(name, (), {})
                instance = object.__new__(kind)
                # A field may not hide a method, such as one that the tests call to compare two instances.
                own = {k: v for k, v in self.decode(fields).items() if not callable(getattr(kind, k, None))}
                vars(instance).update(own)
                return instance
            case dict():
                return self.decode_other(encoded)
        return encoded

    def encode_other(self, value: Any) -> Any:
        raise NotImplementedError

    def decode_other(self, encoded: dict[str, Any]) -> Any:
        raise NotImplementedError


_HELD: list[Any] = []
"""In the program's interpreter: the objects that the tests have a `Remote` for."""


class _Program(_Side):
    def encode_other(self, value: Any) -> Any:
        place = next((place for place, held in enumerate(_HELD) if held is value), len(_HELD))
        _HELD[place : place + 1] = [value]
        return {"held": place}

    def decode_other(self, encoded: dict[str, Any]) -> Any:
        match encoded:
            case {"global": name}:
                return self.namespace[name]
            case {"builtin": name}:
                return getattr(builtins, name)
            case {"function": [code, defaults, closure]}:
                cells = tuple(map(types.CellType, self.decode(closure)))
                code = marshal.loads(bytes.fromhex(code))
                return types.FunctionType(code, self.namespace, None, self.decode(defaults), cells)
        return _HELD[encoded["held"]]


def answer(namespace: dict[str, Any], request: str) -> str:
    """The program's side of a request."""
    classes, operation, arguments, keywords = json.loads(request)
    side = _Program(namespace, classes)
    try:
        arguments = side.decode(arguments)
        result = _OPERATIONS[operation](*arguments, **side.decode(keywords))
        changed = side.encode(arguments[1:]) if result is None else []
        return json.dumps({"result": side.encode(result), "arguments": changed})
    except Exception as error:
        kind = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
        return json.dumps({"error": kind.__name__, "message": str(error)})


class _Tests(_Side):
    def __init__(self, namespace: dict[str, Any], ask: Callable[[str], str]) -> None:
        super().__init__(namespace, [])
        self._ask, self._remotes = ask, dict[int, Remote]()

    def encode_other(self, value: Any) -> Any:
        if isinstance(value, Remote):
            return vars(value)["_address"]
        if isinstance(value, types.FunctionType):  # such as a key to sort by
            closure = [cell.cell_contents for cell in value.__closure__ or ()]
            return {
                "function": [marshal.dumps(value.__code__).hex(), *self.encode([value.__defaults__, closure])]
            }
        if getattr(builtins, name := getattr(value, "__name__", ""), None) is value:
            return {"builtin": name}
        raise TypeError(f"tests cannot pass a {type(value).__name__} to the program")

    def decode_other(self, encoded: dict[str, Any]) -> Any:
        place = int(encoded["held"])
        return self._remotes.setdefault(place, Remote(self, {"held": place}))

    def request(self, operation: str, /, *arguments: Any, **keywords: Any) -> Any:
        own = self.namespace["__name__"]
        self.classes = [k for k, v in self.namespace.items() if isinstance(v, type) and v.__module__ == own]
        request = [self.classes, operation, self.encode(list(arguments)), self.encode(keywords)]
        reply = json.loads(self._ask(json.dumps(request)))
        if "error" in reply:
            kind = getattr(builtins, reply["error"], None)
            # A StopIteration from a call would quietly end a loop such as all(map(candidate, cases)).
            if not (isinstance(kind, type) and issubclass(kind, Exception)) or (
                kind is StopIteration and operation != "next"
            ):
                kind = RuntimeError
            raise kind(str(reply["message"]))
        result = self.decode(reply["result"])
        # Only a function that returns nothing works in place. Otherwise one that empties its argument
        # and returns [] would pass `assert f(x) == sorted(x)`.
        if result is None:
            for mine, theirs in zip(arguments[1:], self.decode(reply["arguments"]), strict=False):
                _overwrite(mine, theirs, self.classes)
        return result


def _overwrite(mine: Any, theirs: Any, classes: list[str]) -> None:
    if type(mine) is type(theirs) and type(mine).__name__ in classes:
        mine, theirs = vars(mine), vars(theirs)
    if isinstance(mine, list | deque | dict | set):
        mine.clear()
        (mine.extend if isinstance(mine, list | deque) else mine.update)(theirs)


def _forwarded(operation: str) -> Callable[..., Any]:
    return lambda self, /, *given, **named: vars(self)["_tests"].request(operation, self, *given, **named)


class Remote:
    """An object of the program's. Comparisons and arithmetic are left out on purpose: it could fake them."""

    def __init__(self, tests: _Tests, address: dict[str, Any]) -> None:
        vars(self).update(_tests=tests, _address=address)

    __call__, __getattr__, __setattr__ = map(_forwarded, ("call", "getattr", "setattr"))
    __iter__, __next__, __len__, __getitem__ = map(_forwarded, ("iter", "next", "len", "getitem"))
    __bool__, __str__ = map(_forwarded, ("bool", "str"))


def connect(namespace: dict[str, Any], names: list[str], ask: Callable[[str], str]) -> None:
    """The tests' side: make each name stand for the program's object of that name."""
    tests = _Tests(namespace, ask)
    namespace.update({name: Remote(tests, {"global": name}) for name in names})
