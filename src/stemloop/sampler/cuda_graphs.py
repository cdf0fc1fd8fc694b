"""CUDA graphs: a step's thousands of kernels, recorded once and then launched as one."""

from collections.abc import Callable

import torch
from torch import Tensor

Work = Callable[[], Tensor]


class GraphRecorder:
    """Records CUDA graphs. They share memory, so a result is valid only until the next replay."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        if device.type == "cuda":
            self.stream, self.memory = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def record(self, work: Work) -> Work:
        """Return a function that replays `work`, or `work` itself if the device is not CUDA.

        `work` must be harmless to run twice, read its inputs from tensors that stay in place, and
        never move a value to or from the host.
        """
        if self.device.type != "cuda":
            return work
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self.device):
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                work()  # libraries set themselves up on first use, which can't be recorded
            torch.cuda.current_stream().wait_stream(self.stream)
            # Other threads, such as NCCL's, may go on calling CUDA.
            with torch.cuda.graph(graph, self.memory, self.stream, "thread_local"):
                result = work()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay
