"""Arrays of no known library, which export their memory by one protocol each."""


class Wrapper:
    """An array of no known library. Each subclass has one protocol."""

    def __init__(self, inner, **changes):
        self.inner, self.changes = inner, changes


class ByInterface(Wrapper):
    @property
    def __array_interface__(self):
        return self.inner.__array_interface__ | self.changes


class ByCudaInterface(Wrapper):
    @property
    def __cuda_array_interface__(self):
        return self.inner.__cuda_array_interface__ | self.changes


class ByDlpack(Wrapper):
    def __dlpack_device__(self):
        return self.changes.get("device") or self.inner.__dlpack_device__()

    def __dlpack__(self, **keywords):
        return self.inner.__dlpack__(**keywords)


class ByOldDlpack(ByDlpack):
    def __dlpack__(self, stream=None):
        return self.inner.__dlpack__(stream=stream)


class ByCopy(ByDlpack):
    def __dlpack__(self, **keywords):
        return self.inner.__dlpack__(**keywords | {"copy": True})


WRAPPERS = {"cpu": (ByInterface, ByDlpack, memoryview), "gpu": (ByCudaInterface, ByDlpack)}
