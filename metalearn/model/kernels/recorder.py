"""Recording work on a GPU as CUDA graphs, each of which launches all its kernels at once."""

from collections.abc import Callable

import torch

_SHARE_OF_MEMORY = 0.5  # with more than this in use, a new shape runs without a graph


class Recorder:
    """Captures graphs that share one pool of memory. It leaves the random state as it was."""

    def __init__(self) -> None:
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def has_room(self) -> bool:
        limit = _SHARE_OF_MEMORY * torch.cuda.get_device_properties().total_memory
        return torch.cuda.memory_reserved() < limit

    def warm_up[T](self, function: Callable[[], T]) -> T:
        """Run `function` as usual. Libraries set up on first use, which cannot be captured."""
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.random.fork_rng([self._stream.device]), torch.cuda.stream(self._stream):
                return function()
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)

    def capture[T](self, function: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Returns what replays `function`, and its result, whose tensors each replay fills in.

        A replay runs no Python. It repeats the kernels, on whatever their memory holds by then.
        """
        graph = torch.cuda.CUDAGraph()
        # Only this thread is restricted, because NCCL's watchdog goes on asking about its events.
        capturing = torch.cuda.graph(
            graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"
        )
        with torch.random.fork_rng([self._stream.device]), capturing:
            result = function()
        return graph.replay, result
