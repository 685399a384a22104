"""A whole run put together from gin bindings: what the command line runs."""

import copy
import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

from episodic_trainer.agents.policy import PolicyAgent
from episodic_trainer.collection.collector import InGroups
from episodic_trainer.collection.matches import play_match
from episodic_trainer.collection.play import iter_episodes, summarize
from episodic_trainer.config.files import bound_value, is_bound
from episodic_trainer.config.registry import configurable
from episodic_trainer.config.scopes import check_names, scope, scoped
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError, check_count
from episodic_trainer.core.protocols import AGENT, Agent, Metrics, Stateful
from episodic_trainer.core.signatures import STATE, NetworkSignature
from episodic_trainer.envs.make import make_env
from episodic_trainer.formats.dataset import Dataset
from episodic_trainer.formats.read import open_dataset
from episodic_trainer.functions.chain import Chain
from episodic_trainer.functions.inputs import input_observation, input_state
from episodic_trainer.functions.targets import target_solved
from episodic_trainer.networks.network import KerasNetwork
from episodic_trainer.runs.run import Run
from episodic_trainer.support.archive import Path
from episodic_trainer.support.imports import tqdm
from episodic_trainer.trainers.demonstrations import Demonstrations
from episodic_trainer.trainers.infer_signature import infer_signature
from episodic_trainer.trainers.row_maker import prepared
from episodic_trainer.trainers.supervised import SupervisedTrainer


@configurable
@dataclasses.dataclass(kw_only=True)
class Experiment:
    """Says where episodes come from. The trainer, the network and the run take their own bindings.

    Attributes:
        env: A Gymnasium id, or a function that makes the environment.
        agent: Plays the episodes to train on, before each epoch.
        episodes_per_epoch: How many, unless `Run.collect_steps` sets a budget of steps.
        max_steps: If set, cuts those episodes off. Evaluation is never cut.
        evaluation_agent: Plays the evaluations. By default the network alone does, greedily.
        opponent: In a game for two, whom the evaluations are played against, on each side by turns.
        evaluation_episodes: How many in each; 0 for none.
        confirmation_episodes: If set, an evaluation that meets `Run.goal` is done again with this many.
        group_size: The episodes in one job for a worker. By default a quarter of them, and at most 16.
        n_envs: The most episodes of a group that are played at once, sharing network calls.
        data: Stored episodes: paths, or a function that returns episodes. They go into the buffer first.
        max_data_episodes: If set, only the first so many are used.
        demonstrations_fn: If set, the stored episodes are demonstrations instead, as this function of
            them (such as `sqil`) describes.
        solved_threshold: The return from which an episode counts as solved, in place of the registered one.
        reanalysis_fn: If set, as `@Reanalysis`, old episodes are searched again and added anew. It is
            called with the environment, the agent and the network.
        networks: To train several on the same episodes, their names, such as `('agent', 'model')`. Each
            is built and trained in the gin scope of its name. Agents act on the one named 'agent'.
        signature: By default it is inferred from the trainer's functions and one episode. With several
            networks it is that of 'agent', or a dict by name.
        seed: Of everything that the config does not seed separately.
    """

    env: str | Callable[[], Any] | None = None
    agent: Agent | None = None
    episodes_per_epoch: int = 8
    max_steps: int | None = None
    evaluation_agent: Agent | None = None
    opponent: Agent | None = None
    evaluation_episodes: int = 20
    confirmation_episodes: int | None = None
    group_size: int | None = None
    n_envs: int = 32
    data: str | Sequence[str] | Callable[[], Iterable[Episode]] | None = None
    max_data_episodes: int | None = None
    demonstrations_fn: Callable[[Iterable[Episode]], Demonstrations] | None = None
    solved_threshold: float | None = None
    reanalysis_fn: Callable[..., Callable[[Episode], list[Episode]]] | None = None
    networks: Sequence[str] = ()
    signature: NetworkSignature | dict[str, NetworkSignature] | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        self.seed = check_count('seed', self.seed, 0)
        self._names = check_names(self.networks)
        for name in ('agent', 'evaluation_agent', 'opponent'):
            agent = getattr(self, name)
            if agent is not None and (isinstance(agent, type) or not hasattr(agent, 'act')):
                raise UsageError(
                    f'Experiment.{name} must be an agent, such as @PolicyAgent(), but it is {agent!r}.'
                )

    @functools.cached_property
    def dataset(self) -> Dataset | None:
        """The files that `data` names, if it names any."""
        return None if self.data is None or callable(self.data) else open_dataset(self.data)

    def stored_episodes(self, description: str | None = None) -> Iterator[Episode]:
        """Yields the episodes of `data`; with a `description`, under a bar on a terminal."""
        episodes = self.data() if callable(self.data) else self.dataset or ()
        limit = self.max_data_episodes and check_count('max_data_episodes', self.max_data_episodes)
        episodes = itertools.islice(episodes, limit)
        if description and sys.stderr.isatty():
            total = limit or (self.dataset and self.dataset.n_episodes)
            episodes = tqdm.tqdm(episodes, description, total, unit=' episodes', leave=False, delay=0.5)
        for episode in episodes:
            if self.solved_threshold is not None:
                episode = dataclasses.replace(
                    episode, solved=bool((episode.return_ or 0) >= self.solved_threshold)
                )
            yield episode

    def make_env(self) -> Any:
        """Returns a new environment."""
        if not (isinstance(self.env, str) or callable(self.env)):
            raise UsageError(
                f'There is no environment to play in: Experiment.env is {self.env!r:.60}, and not an id or a '
                'function. Name one, as in --gin_param "Experiment.env=\'CartPole-v1\'".'
            )
        return make_env(self.env) if isinstance(self.env, str) else self.env()

    def play(
        self, agent: Agent | None, predictor: Any, seed: int, **options: Any
    ) -> Generator[Episode, None, None]:
        """Yields episodes of `agent`, or of the network alone. `options` are those of `iter_episodes`."""
        options = {'n_envs': self.n_envs, 'solved_threshold': self.solved_threshold} | options
        return iter_episodes(self.make_env, agent or PolicyAgent(), predictor, seed=seed, **options)

    def collect(self, predictor: Any, seed: int, indices: range | None = None) -> Iterator[Episode]:
        """Plays one epoch's episodes, or those of them with these indices."""
        indices = indices or range(check_count('episodes_per_epoch', self.episodes_per_epoch))
        options = {'first_episode': indices.start, 'n_episodes': len(indices), 'max_steps': self.max_steps}
        return self.play(self.agent, predictor, seed, **options)

    def evaluate(self, predictor: Any, seed: int, n_episodes: int | None = None) -> Metrics:
        """Plays an evaluation, and returns its statistics."""
        n_episodes = check_count('n_episodes', self.evaluation_episodes if n_episodes is None else n_episodes)
        return summarize(self._play_evaluation(predictor, seed, range(n_episodes)))

    def _play_evaluation(self, predictor: Any, seed: int, indices: range) -> Iterable[Episode]:
        options: dict[str, Any] = {'first_episode': indices.start, 'n_episodes': len(indices)}
        if self.opponent is None:
            return self.play(self.evaluation_agent, predictor, seed, **options)
        players = self.evaluation_agent or PolicyAgent(), self.opponent
        return play_match(self.make_env, *players, predictor, seed=seed, n_envs=self.n_envs, **options)

    def build_network(self, signature: NetworkSignature | None = None, name: str = '') -> KerasNetwork:
        """Returns an untrained network: the only one, or that of `networks` with this name."""
        with scope(name):
            return KerasNetwork(signature or self._find_signature(name), **self._seed_for('KerasNetwork'))

    def build_run(self, output_dir: Path, **options: Any) -> Run:
        """Returns the run, ready to start or to resume. `options` are `Run`'s, such as `workers`."""
        if self.agent is None and (self.data is None or self.demonstrations_fn is not None):
            raise UsageError(
                'The config has no source of episodes. Give --data PATH, or bind Experiment.env and '
                'Experiment.agent as the config cartpole does.'
            )
        has_workers = any(
            options.get(x, bound_value(f'Run.{x}')) for x in ('workers', 'ray_address', 'asynchronous')
        )
        if has_workers and is_bound('iter_episodes.observers'):
            raise UsageError(
                'iter_episodes.observers would run in every worker at once, and again for work that is '
                'redone. Use no workers, or watch the episodes from SupervisedTrainer.prepare.'
            )
        player = copy.copy(self)  # For the workers, which have no use for the stored episodes.
        vars(player).update(data=None, dataset=None, demonstrations_fn=None)
        collect_fn = evaluate_fn = None
        if self.agent is not None:
            n_episodes = check_count('episodes_per_epoch', self.episodes_per_epoch)
            collect_fn = self._in_groups(player.collect, n_episodes, self.agent)
        if self.env is not None and check_count('evaluation_episodes', self.evaluation_episodes, 0):
            agents = self.evaluation_agent, self.opponent
            evaluate_fn = self._in_groups(player._play_evaluation, self.evaluation_episodes, *agents)
            evaluate_fn = dataclasses.replace(evaluate_fn, n_to_confirm=self.confirmation_episodes)
        networks = {name: self.build_network(name=name) for name in self._names}
        trainers = {name: self._build_trainer(name, networks, output_dir) for name in self._names}
        return Run(
            trainers.get('', trainers),
            networks.get('', networks),
            collect_fn,
            output_dir,
            evaluate_fn=evaluate_fn,
            fill_fn=self._fill if self._fills else None,
            **self._seed_for('Run') | options,
        )

    def _in_groups(self, play: Callable[..., Any], n_episodes: int, *agents: Agent | None) -> InGroups:
        stateful: list[Any] = [agent for agent in agents if isinstance(agent, Stateful)]
        return InGroups(_WithAgents(play, stateful) if stateful else play, n_episodes, self.group_size)

    @property
    def _fills(self) -> bool:
        return self.data is not None and self.demonstrations_fn is None

    def _build_trainer(
        self, name: str, networks: dict[str, KerasNetwork], output_dir: Path
    ) -> SupervisedTrainer:
        with scope(name):
            options = self._seed_for('SupervisedTrainer')
            if self.demonstrations_fn is not None:
                options['demonstrations'] = self.demonstrations_fn(self.stored_episodes('Reading'))
            elif self._fills and not any(
                is_bound(scoped(f'SupervisedTrainer.replay_buffer{x}'))
                for x in ('', '_directory', '_compression')
            ):
                options |= {
                    'replay_buffer_directory': f'{output_dir}/replay' + (name and f'-{name}'),
                    'replay_buffer_memory_limit': 1 << 29,
                }
            if name in ('', AGENT) and self.reanalysis_fn is not None:
                options['prepare'] = self._with_reanalysis(self.reanalysis_fn, networks.get('', networks))
            return SupervisedTrainer(networks[name].signature, **options)

    def _with_reanalysis(self, reanalysis_fn: Callable[..., Any], network: Any) -> Chain:
        """Returns the trainer's `prepare`, after reanalysis, which needs episodes as they were played."""
        if self.agent is None or bound_value(scoped('SupervisedTrainer.validation_fraction')):
            raise UsageError(
                'Experiment.reanalysis_fn needs Experiment.agent to search with, and no validation_fraction, '
                'since held-out episodes would come back to be trained on.'
            )
        reanalysis = reanalysis_fn(self.make_env, self.agent, network, **self._seed_for('Reanalysis'))
        prepare = bound_value(scoped('SupervisedTrainer.prepare'))
        return _Preparations([reanalysis] if prepare is None else [reanalysis, prepare])

    def _seed_for(self, name: str) -> dict[str, Any]:
        return {} if is_bound(scoped(f'{name}.seed')) else {'seed': self.seed}

    def _find_signature(self, name: str) -> NetworkSignature:
        given = (
            self.signature if isinstance(self.signature, dict) else dict.fromkeys(('', AGENT), self.signature)
        )
        if (signature := given.get(name)) is not None:
            return signature
        if self.agent is not None:
            episode = next(self.play(self.agent, None, self.seed, n_episodes=1, max_steps=2))
        elif (episode := next(self.stored_episodes(), None)) is None:  # type: ignore[assignment]
            raise UsageError('The data holds no whole episode to train on.')
        episode = [*prepared(episode, [bound_value(scoped('SupervisedTrainer.prepare'))]), episode][0]
        # No network has played yet, so there is no recorded state for a recurrent one.
        if is_bound(scoped('input_state.size')) and STATE not in episode.transition_batch.agent_info:
            recorded = episode.transition_batch.agent_info | {STATE: input_state(episode, stored=False)}  # type: ignore[call-arg]
            episode = episode.with_steps(agent_info=recorded)
        functions = (
            bound_value(scoped('SupervisedTrainer.input'), input_observation),
            bound_value(scoped('SupervisedTrainer.target'), target_solved),
        )
        return infer_signature(episode, *functions)

    def _fill(self, trainer: SupervisedTrainer | dict[str, SupervisedTrainer]) -> None:
        for each in trainer.values() if isinstance(trainer, dict) else [trainer]:
            self._fill_one(each)

    def _fill_one(self, trainer: SupervisedTrainer) -> None:
        buffers = (trainer.replay_buffer, trainer.validation_buffer)
        for index, episode in enumerate(self.stored_episodes('Reading')):
            try:
                trainer.add_episode(episode)
            except UsageError as error:
                raise UsageError(
                    f'Episode {index} of {self.dataset.path if self.dataset else "the data"}: {error}'
                ) from None
            if any(buffer.n_added > len(buffer) for buffer in buffers):
                raise UsageError(
                    f'The data has more rows than the replay_buffer_capacity of {buffers[0].capacity}, so '
                    'some would never be trained on. Raise SupervisedTrainer.replay_buffer_capacity; without '
                    'an agent, it fits the data if left unset. If memory is short, set '
                    "replay_buffer_directory, or replay_buffer_compression='lz4'; or use fewer episodes with "
                    'Experiment.max_data_episodes.'
                )


class _WithAgents:
    """A function that plays, whose state is that of its agents."""

    def __init__(self, play: Callable[..., Any], agents: Sequence[Stateful]) -> None:
        self._play, self._agents = play, agents

    def __call__(self, *arguments: Any) -> Any:
        return self._play(*arguments)

    def get_state(self) -> dict[str, Any]:
        return {'agents': [agent.get_state() for agent in self._agents]}

    def set_state(self, state: dict[str, Any]) -> None:
        for agent, own in zip(self._agents, state['agents'], strict=True):
            agent.set_state(own)


class _Preparations(Chain):
    """A chain of `prepare` hooks, any of which may return a list."""

    def __call__(self, value: Any, *args: Any, **kwargs: Any) -> list[Episode]:
        return prepared(value, list(self.functions))
