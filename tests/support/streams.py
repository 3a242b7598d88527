"""CuPy streams and graphs, on a rank."""


def new_stream():
    import cupy

    cupy.cuda.Device().synchronize()  # It will not wait for uploads on the default stream.
    return cupy.cuda.Stream(non_blocking=True)


def capture(stream, work):
    with stream:
        stream.begin_capture()
        try:
            work()
        finally:
            graph = stream.end_capture()
    return graph
