"""Agents that are made anew as a run goes on, so that their arguments can follow schedules."""

import collections
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from episodic_trainer.agents.policy import PolicyAgent
from episodic_trainer.collection.play import check_agent
from episodic_trainer.config.active import Arguments
from episodic_trainer.config.referrers import referrers
from episodic_trainer.config.registry import configurable
from episodic_trainer.core.errors import wrong_value
from episodic_trainer.core.protocols import Agent, Stateful
from episodic_trainer.runs.schedules.position import Moment, Position, at, at_landmarks, present
from episodic_trainer.support.seeds import seeded_globals

T = TypeVar('T')

_AGENTS = ('agent', 'evaluation_agent', 'opponent')


@configurable
def scheduled_agent(make_agent: Callable[[], Agent]) -> Agent:
    """Returns an agent that is made anew for each epoch, so that its arguments can follow schedules.

    Each new agent takes over the state of the one before, if it has `get_state` and `set_state`. The agent is
    also made at once for every point of its schedules, so that a bad value raises an error before training.

    Args:
        make_agent: A function without arguments that makes the agent, such as `lambda:
            PolicyAgent(epsilon=from_schedule({1: 1.0, 20: 0.05}))`.
    """
    if not callable(make_agent):
        raise wrong_value('make_agent', 'a function that makes an agent', make_agent)
    agent, moment = _make_at(Position(), make_agent)
    check_agent(agent, "make_agent's result")
    with seeded_globals(0):
        collections.deque(at_landmarks(make_agent, moment), maxlen=0)
    return (_StatefulRemade if isinstance(agent, Stateful) else _Remade)(make_agent, agent, moment)


def _make_at(position: Position, make_agent: Callable[[], Any]) -> tuple[Any, Moment]:
    with at(position) as moment, seeded_globals(position.epoch):  # Every worker must make the same one.
        return make_agent(), moment


class _Remade:
    """Passes for the agent of the present position, or outside a run for the latest one."""

    def __init__(self, make_agent: Callable[[], Any], agent: Any, moment: Moment) -> None:
        self._make_agent, self._agent, self._made_at = make_agent, agent, moment
        self._used_at: Moment | None = None

    @property
    def act(self) -> Any:
        """The agent's own method, by which `play` knows a tree search."""
        if (moment := present()) is not None and moment is not self._used_at:
            if moment.position != self._made_at.position:
                agent, made_at = _make_at(moment.position, self._make_agent)
                if isinstance(agent, Stateful):
                    agent.set_state(self._agent.get_state())
                self._agent, self._made_at = agent, made_at
            moment.readings |= self._made_at.readings
            self._used_at = moment
        return self._agent.act

    def __getattr__(self, name: str) -> Any:
        if name.startswith('_'):
            raise AttributeError(name)
        if name == 'act':  # Python comes here if making the agent raised an AttributeError. Raise that again.
            return vars(_Remade)['act'].fget(self)
        return getattr(self._agent, name)


class _StatefulRemade(_Remade):
    def get_state(self) -> dict[str, Any]:
        return self._agent.get_state()

    def set_state(self, state: dict[str, Any]) -> None:
        self._agent.set_state(state)


def with_scheduled_agents(experiment_class: type[T]) -> type[T]:
    """Has `Experiment` follow the schedules of the agents that it takes from gin.

    This goes around gin's wrapper, because inside it a bound agent cannot be told from a given one.
    An experiment that is made inside `at` keeps the values of that position.
    """
    initialize = experiment_class.__init__

    @functools.wraps(initialize)
    def initialize_and_follow(self: Any, *arguments: Any, **given: Any) -> None:
        initialize(self, *arguments, **given)
        if not (referrers('from_schedule') or referrers('from_curriculum')):
            return
        if moment := present():
            self._position = moment.position
            agent, made_at = _make_at(moment.position, PolicyAgent)  # It evaluates if no other agent does.
            if self.evaluation_agent is None and made_at.readings:
                self.evaluation_agent = agent
            return
        for name in _AGENTS:
            make_agent = Arguments(experiment_class).maker(name)
            if name not in given and _make_at(Position(), make_agent)[1].readings:
                setattr(self, name, scheduled_agent(make_agent))

    experiment_class.__init__ = initialize_and_follow  # type: ignore[method-assign]
    return experiment_class
