"""Every exception that the library raises on purpose."""


class Error(Exception):
    """Base of all errors raised by cutlass-ops."""


class OperandError(Error, ValueError):
    """An operand or an option has a shape, type, device or value that the call cannot take."""


class EpilogueError(Error):
    """An epilogue function cannot be fused, or was not given the operands it asks for."""


class UnsupportedError(Error):
    """The request is valid, but no kernel can be built for it."""


class CompileError(Error):
    """A compiler rejected the emitted source."""


class ToolchainError(Error):
    """A compiler or a set of headers is missing or of the wrong version."""


class DeviceError(Error):
    """There is no usable GPU, or the driver reported a failure."""
