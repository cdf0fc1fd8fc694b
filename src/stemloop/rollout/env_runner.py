"""Where an environment's code runs."""

from collections.abc import Sequence

from stemloop.envs.config import EnvConfig
from stemloop.envs.env import Env
from stemloop.envs.rewards import Grade, Pair, make_reward_jobs, parse_grades
from stemloop.formats.originals import to_originals
from stemloop.records import Task, Trace
from stemloop.rollout.episode import Episode, Respond
from stemloop.utils.timeouts import EventLoop, OnIdle, RewardRunner


class EnvRunner:
    """Runs the user's tools and rewards in this process. `RayEnvRunner` runs them in actors.

    `steps` is the length of the training run, which rewards in TRL's form can read.
    """

    grace_seconds = 0.005  # how long the sampler waits for a tool: see `Scheduler`

    def __init__(self, env: Env, config: EnvConfig, steps: int = 0) -> None:
        self.env, self.config, self.steps = env, config, steps
        self.loop = EventLoop()

    async def play(self, task: Task, respond: Respond) -> Trace:
        return await Episode(self.env, task, self.config, self.loop).play(respond)

    def run_reward(
        self, name: str, pairs: Sequence[Pair], step: int, on_idle: OnIdle | None = None
    ) -> list[Grade]:
        reward = self.env.rewards[name]
        pairs = [(to_originals(task, task), to_originals(trace, task)) for task, trace in pairs]
        jobs = make_reward_jobs(reward, pairs, step, self.steps)
        runner = RewardRunner(self.config.reward_timeout, self.config.reward_workers, self.loop)
        results = runner.run([call for call, _ in jobs], on_idle)
        grades: dict[int, Grade] = {}
        for (_, indices), result in zip(jobs, results, strict=True):
            grades |= zip(indices, parse_grades(result, len(indices), reward), strict=True)
        return [grades[i] for i in range(len(pairs))]

    def reward_groups(self, name: str, pairs: Sequence[Pair]) -> list[list[int]]:
        """For each call of the reward, the indices of the pairs that it would grade."""
        return [indices for _, indices in make_reward_jobs(self.env.rewards[name], pairs, 0, 0)]

    def close(self) -> None:
        self.loop.close()
