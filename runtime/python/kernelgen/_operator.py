import json
import sys
from collections.abc import Callable
from typing import Any, Self

from kernelgen import _frameworks, _native, _streams
from kernelgen._context import Context, native_context, serial_of
from kernelgen._devices import parse_device
from kernelgen._documents import Document, encoded_path, is_path, json_text
from kernelgen._errors import BadInputError
from kernelgen._outputs import allocate_outputs
from kernelgen._signature import Signature, signature_of
from kernelgen._tensor import Tensor
from kernelgen._values import whole


class Operator:
    """A loaded spec, as `load` gives it. Threads may share one."""

    def __init__(
        self, canonical: str, signature: Signature, context: Context | None, native: _native.Operator | None = None
    ) -> None:
        self._canonical = canonical
        self._names, self._written, self._outputs = signature
        self._context = context
        self._context_serial = serial_of(context)
        self._native = native  # none yet, if it was loaded in a traced function

    @property
    def spec(self) -> dict[str, Any]:
        """Its fields, with the defaults filled in."""
        return dict(json.loads(self._canonical))

    def __call__(self, /, **arguments: Any) -> dict[str, Any]:
        """Launches on the current stream, and gives the outputs and the in-place tensors by name.

        The arguments are the spec's tensors, and `workspace`, `max_q_len` and `max_kv_len`. Outputs and the workspace
        are allocated unless given. None leaves out an optional tensor, such as `lse`. CPU tensors run on the simulator.
        """
        torch = sys.modules.get("torch")
        # A tracer would not see a direct launch, and would leave it out of its graph.
        if torch is not None and (
            torch.compiler.is_dynamo_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing()
        ):
            from kernelgen import _torch_op

            return _torch_op.call(self, arguments)
        return self._launch(arguments, torch is not None and torch.is_grad_enabled())

    def prepare(self, device: object) -> None:
        """Finds or compiles every kernel that it can launch, and loads them. Needed before a CUDA graph's capture."""
        self._loaded().prepare(parse_device(device))

    def workspace_size(self, device: object, *, max_tokens: int, max_sequences: int, max_kv_len: int) -> int:
        """The bytes of a workspace that serves every call within these limits, at any alignment."""
        limits = whole("max_tokens", max_tokens), whole("max_sequences", max_sequences), whole("max_kv_len", max_kv_len)
        return self._loaded().workspace_size(parse_device(device), *limits)

    def __repr__(self) -> str:
        return f"kernelgen.load({self.spec!r})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Callable[..., "Operator"], tuple[str, Context | None]]:
        return load, (self._canonical, self._context)

    def _loaded(self) -> _native.Operator:
        if self._native is None:
            self._native = load_native(self._canonical, self._context)
        return self._native

    def _launch(self, arguments: dict[str, Any], gradients: bool, allocated: tuple[str, ...] = ()) -> dict[str, Any]:
        for output in self._outputs:
            if arguments.get(output[0]) is None:
                allocated += allocate_outputs(self._outputs, arguments)
                break
        written = (self._native or self._loaded()).launch(arguments, gradients, allocated)
        return self._export_and_launch(arguments, allocated) if written is None else written

    def _export_and_launch(self, arguments: dict[str, Any], allocated: tuple[str, ...]) -> dict[str, Any]:
        """For tensors that lack DLPack's C exchange API, and for refusing what is no fit tensor."""
        tensors = self._checked_tensors(arguments)
        if any(_frameworks.dispatches_in_python(type(tensor)) for tensor in tensors.values()):
            from kernelgen import _torch_op

            return _torch_op.call(self, arguments, allocated)
        device = _frameworks.device_of(*next(iter(tensors.items())))
        written = self._written_among(arguments)
        _streams.wait_for_readers([*written.values(), arguments.get("workspace")])
        capsules, workspaces = {}, []  # which hold their memory until its library has been ordered after the call

        def allocate(size: int) -> object:
            workspaces.append(_frameworks.framework_of(tensors.values(), device).empty([size], "uint8", device))
            return _frameworks.exported("workspace", workspaces[-1], stream)[0]

        with _streams.ordered_stream(device, tensors.values()) as stream:
            for name, tensor in tensors.items():
                if isinstance(tensor, Tensor):
                    tensor._gate.check(name)
                else:
                    capsules[name] = _frameworks.exported(name, tensor, stream)
            if self._loaded().launch(arguments | capsules, False, allocated, stream, allocate) is None:
                raise BadInputError("another thread closed the step before the call was launched")
        for tensor in written.values():
            if note_writes := _frameworks.write_hook(type(tensor)):
                note_writes([tensor])
        return written

    def _checked_tensors(self, arguments: dict[str, Any]) -> dict[str, Any]:
        tensors = {}
        for name, value in arguments.items():
            if value is not None and (name in self._names or name == "workspace"):
                _frameworks.check_tensor(name, value)
                tensors[name] = value
        return tensors

    def _written_among(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return {name: arguments[name] for name in self._written if arguments.get(name) is not None}


def load(spec: Document, context: Context | None = None) -> Operator:
    """Checks a spec, given as a dict, as JSON or by its path. Compiles nothing; equal specs share their kernels."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.compiler.is_dynamo_compiling():
        from kernelgen import _torch_op

        canonical, signature = _torch_op.describe(_torch_op.with_fixed_numbers(spec))
        return Operator(canonical, signature, context)
    native = load_native(spec, context)
    return Operator(native.canonical(), signature_of(native), context, native)


def load_native(spec: Any, context: Context | None) -> _native.Operator:
    owner = native_context(context)
    if is_path(spec):
        return owner.load_file(encoded_path(spec))
    return owner.load_json(json_text(spec, "spec").encode(errors="surrogatepass"))
