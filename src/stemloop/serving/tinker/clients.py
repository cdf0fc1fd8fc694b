"""What the server holds for one ServiceClient. Every id begins with that of its session."""

import time
from collections import OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from stemloop.records import Json
from stemloop.serving.openai_errors import Problem, problem_of
from stemloop.serving.tinker.sampler_weights import Frozen

Result = Json | bytes

KEEP_RESULTS = 600.0  # seconds; the SDK asks at once, and retries for 300
MOST_SAMPLERS = 32


def failure(error: Exception) -> Json:
    """Sent with status 200: the SDK polls for ever on a 5xx."""
    problem = problem_of(error)
    category = "user" if problem.status < 500 else "server"
    return {"error": problem.body["error"]["message"], "category": category}


def attempt(work: Callable[[], Result]) -> Result:
    try:
        return work()
    except Exception as error:
        return failure(error)


@dataclass
class Client:
    models: set[str] = field(default_factory=set)
    results: dict[str, Future[Result]] = field(default_factory=dict)
    closed: bool = False
    _samplers: OrderedDict[str, Frozen] = field(default_factory=OrderedDict)
    _finished: deque[tuple[float, str]] = field(default_factory=deque)

    def promise(self, request_id: str) -> Future[Result]:
        self.results[request_id] = result = Future[Result]()
        result.add_done_callback(lambda _: self._finished.append((time.monotonic(), request_id)))
        return result

    def forget_old_results(self) -> None:
        while self._finished and time.monotonic() - self._finished[0][0] > KEEP_RESULTS:
            del self.results[self._finished.popleft()[1]]

    def keep(self, sampler_id: str, frozen: Frozen) -> None:
        """The SDK never says that a sampling client is done with, so the least used one goes."""
        for key, earlier in list(self._samplers.items()):
            if frozen.follows and earlier.follows == frozen.follows:
                self._samplers[key] = frozen
        self._samplers[sampler_id] = frozen
        while len(self._samplers) > MOST_SAMPLERS:
            self._samplers.popitem(last=False)

    def sampler(self, sampler_id: str) -> Frozen:
        try:
            self._samplers.move_to_end(sampler_id)
            return self._samplers[sampler_id]
        except KeyError:
            raise Problem(
                404,
                f"no such sampling client: only the {MOST_SAMPLERS} that were used last are kept. "
                "Weights that save_weights_for_sampler has named can be opened again",
            ) from None
