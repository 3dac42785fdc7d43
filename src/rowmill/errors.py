"""What can go wrong, sorted by what the caller can do about it."""


class RowmillError(Exception):
    """Stops a whole call or command. The message names the thing, the place and the way out."""


class RefusedError(RowmillError):
    """Raised before any work is done: a bad setting, input or model."""


class PromptError(RowmillError):
    """Concerns one prompt alone: it becomes an error row, or an HTTP 400."""


class DeviceMemoryError(RowmillError):
    """A step did not fit on the device. A smaller one may."""


class UnsupportedModelError(RefusedError):
    """The model may be sound, but it needs arithmetic that rowmill's own engine lacks."""
