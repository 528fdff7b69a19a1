"""Notices a run that is going nowhere, and says why."""

import logging
from collections import Counter, deque

from agent_rl_proto.errors import RunStopped, UserError
from agent_rl_proto.v1 import records_pb2, rollout_pb2

logger = logging.getLogger(__name__)

_WINDOW = 100
_FIRST_EPISODES = 32
_MOST_WARNINGS = 5


class Unhealthy(RunStopped):
    """Too many episodes failed or went unscored."""


class BrokenReward(Unhealthy, UserError):
    pass


class EpisodeGuard:
    """Stops a run when over half of its last 100 episodes have no score, or sooner if the reward has never worked."""

    def __init__(self) -> None:
        self._recent: deque[rollout_pb2.WatchResponse] = deque(maxlen=_WINDOW)
        self._warned: set[str] = set()

    def observe(self, report: rollout_pb2.WatchResponse) -> None:
        self._recent.append(report)
        if report.scored:
            return
        if (cause := _cause(report)) not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(cause)
            logger.warning("Episode %s is left out: %s", report.episode_id, cause)
        unscored = [report for report in self._recent if not report.scored]
        if len(unscored) > _WINDOW // 2:
            cause = Counter(map(_cause, unscored)).most_common(1)[0][0]
            raise Unhealthy(
                f"{len(unscored)} of the last {len(self._recent)} episodes failed or went unscored: {cause}"
            )
        if len(self._recent) == _FIRST_EPISODES:
            self.check_reward_works()

    def check_reward_works(self) -> None:
        if self._recent and all(map(_reward_raised, self._recent)):
            raise BrokenReward(f"None of {len(self._recent)} episodes could be scored: {_cause(self._recent[-1])}")


def _reward_raised(report: rollout_pb2.WatchResponse) -> bool:
    return report.ending != records_pb2.ENDING_FAILED and report.HasField("error")


def _cause(report: rollout_pb2.WatchResponse) -> str:
    is_failed = report.ending == records_pb2.ENDING_FAILED
    return report.error or (report.reason if is_failed else "a reward source returned None")
