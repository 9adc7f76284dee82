"""What a model is handed in place of a tensor that only kernelgen's attention can read."""

from typing import Any, ClassVar, NoReturn, Self

from kernelgen import UnsupportedError


class _MissingAttributeError(UnsupportedError, AttributeError):
    """Lets `hasattr` answer no."""


class StandIn:
    """Has a shape and can be passed on. Computing with it raises, so no change to it can be lost."""

    refusal: ClassVar[str]
    ndim = 4
    shape: tuple[int, ...]

    def dim(self) -> int:
        return self.ndim

    def contiguous(self) -> Self:
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise _MissingAttributeError(self.refusal)

    @classmethod
    def __torch_function__(cls, *arguments: Any, **options: Any) -> NoReturn:
        raise UnsupportedError(cls.refusal)

    def _refuse(self, *arguments: Any) -> NoReturn:
        raise UnsupportedError(self.refusal)

    def __getitem__(self, index: Any) -> "StandIn":
        self._refuse()

    __setitem__ = __invert__ = __neg__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __and__ = __or__ = _refuse
    # Comparing by identity would make `mask == 0` quietly false.
    __eq__ = __ne__ = _refuse
    __hash__ = object.__hash__
