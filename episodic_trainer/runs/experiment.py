"""A whole run put together from gin bindings: what the command line runs."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import os
import re
import sys
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, Self, TypeAlias

from episodic_trainer.agents.action_heads import with_action_space
from episodic_trainer.agents.policy import PolicyAgent
from episodic_trainer.collection.collector import InGroups
from episodic_trainer.collection.latent_reanalysis import LatentReanalysis
from episodic_trainer.collection.matches import play_match
from episodic_trainer.collection.play import check_env_fn, iter_episodes, summarize
from episodic_trainer.collection.reanalysis import Reanalysis
from episodic_trainer.config.active import Arguments
from episodic_trainer.config.bindings import Config
from episodic_trainer.config.inheritance import naming_inherited
from episodic_trainer.config.own_config import OwnConfig
from episodic_trainer.config.registry import configurable
from episodic_trainer.config.scopes import scope
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError, check_count, wrong_value
from episodic_trainer.core.protocols import AGENT, Agent, Metrics, Predicts, Stateful
from episodic_trainer.core.signatures import STATE, NetworkSignature
from episodic_trainer.envs.make import close_env
from episodic_trainer.envs.spaces import action_facts
from episodic_trainer.formats.dataset import Dataset
from episodic_trainer.formats.inputs import Inputs
from episodic_trainer.formats.read import open_dataset
from episodic_trainer.functions.chain import Chain
from episodic_trainer.functions.inputs import input_state
from episodic_trainer.networks.network import KerasNetwork
from episodic_trainer.replay.options import MAX_CAPACITY
from episodic_trainer.runs.defaults.python_defaults import bind_as_command, takes_defaults
from episodic_trainer.runs.folder.data_intake import DataIntake, explaining_new_data
from episodic_trainer.runs.folder.run_folder import RunFolder
from episodic_trainer.runs.read_columns import check_columns
from episodic_trainer.runs.run import Run
from episodic_trainer.runs.schedules.agents import with_scheduled_agents
from episodic_trainer.runs.schedules.position import Position
from episodic_trainer.runs.schedules.stages import at_present_stage, check_stages
from episodic_trainer.runs.self_rating import SelfRating
from episodic_trainer.runs.symmetry_check import check_symmetries
from episodic_trainer.runs.warm_start import warm_start
from episodic_trainer.support.archive import Path
from episodic_trainer.support.imports import tqdm
from episodic_trainer.trainers.demonstrations import Demonstrations
from episodic_trainer.trainers.infer_signature import infer_signature
from episodic_trainer.trainers.row_maker import prepared
from episodic_trainer.trainers.supervised import SupervisedTrainer

Predictors: TypeAlias = Predicts | dict[str, Predicts] | None
"""What agents act on: a predictor, one for each of several networks, or nothing."""

_BUFFER_CHOICES = ('replay_buffer', 'replay_buffer_directory', 'replay_buffer_compression')


@with_scheduled_agents
@configurable
@dataclasses.dataclass(kw_only=True)
class Experiment:
    """Builds a whole run from gin bindings. Its own fields say where the episodes come from.

    The trainer, the network and the `Run` take their own bindings. With files as `data`, and neither a target
    nor a `signature`, what it builds has the defaults of `train --data`. They hold for that run or network
    alone, and gin's config stays as it is.

    Attributes:
        env: A Gymnasium id, or a function that makes the environment.
        agent: The agent that plays the episodes to train on, before each epoch. With `None`, only `data` is
            trained on.
        episodes_per_epoch: How many episodes it plays, unless `Run.collect_episodes` or `Run.collect_steps`
            sets a budget.
        max_steps: If set, those episodes are truncated after this many steps. So are evaluations, if the
            environment has no time limit.
        random_opening: Those episodes begin after up to this many random moves, which are not recorded.
        evaluation_agent: The agent that plays the evaluations. By default the network alone does, greedily.
        opponent: In a game, the agent that evaluations are played against, from each seat in turn. It has no
            network, unless one of `networks` is named 'opponent'.
        evaluation_episodes: The number of episodes in each evaluation; 0 for no evaluations.
        confirmation_episodes: If set, an evaluation that meets `Run.goal` is repeated with this many
            episodes, so that the other evaluations can be short.
        group_size: The number of episodes in one job for a worker. By default a quarter of an epoch's or an
            evaluation's episodes, and at most 16.
        group_steps: If set, a group begins no more episodes to train on once it has this many steps, or
            `Run.collect_steps` if that is fewer.
        n_envs: The most episodes of a group that are played at once, sharing network calls.
        data: Stored episodes, which go into the buffer first: one or more paths as `open_dataset` takes them,
            or a function that returns episodes.
        max_data_episodes: If set, only this many episodes from the start of `data` are used.
        data_recipe: What to learn from the files of `data`, if the config binds no target: a function
            `(config, dataset, survey) -> config`, such as `@robot_recipe`. By default their actions are
            cloned.
        demonstrations_fn: A function from episodes to `Demonstrations`, such as `@sqil`. If it is set, `data`
            becomes demonstrations, and does not go into the replay buffer.
        solved_threshold: The return from which an episode counts as solved, in place of the registered one.
        reanalysis_fn: `@Reanalysis` or the like, to search old episodes again and add them anew. It is called
            with the environment, the agent and the network.
        networks: To train several networks on the same episodes, their names, such as `('agent', 'model')`.
            Each is built and trained in the gin scope of its name. Agents act on the one named 'agent'.
        signature: The network's signature. By default it is inferred from the trainer's functions and one
            episode. With several networks it is that of 'agent', or a dict by name.
        init_from: A run or a checkpoint whose weights a new run starts from, or a dict of them by network.
        freeze: With `init_from`, patterns for the layers not to train, as in `warm_start`.
        seed: The seed of everything that the config does not seed separately.
    """

    env: str | Callable[[], Any] | None = None
    agent: Agent | None = None
    episodes_per_epoch: int = 8
    max_steps: int | None = None
    random_opening: int = 0
    evaluation_agent: Agent | None = None
    opponent: Agent | None = None
    evaluation_episodes: int = 20
    confirmation_episodes: int | None = None
    group_size: int | None = None
    group_steps: int | None = None
    n_envs: int = 32
    data: str | Sequence[str] | Callable[[], Iterable[Episode]] | None = None
    max_data_episodes: int | None = None
    data_recipe: Callable[..., Config] | None = None
    demonstrations_fn: Callable[[Iterable[Episode]], Demonstrations] | None = None
    solved_threshold: float | None = None
    reanalysis_fn: Callable[..., Callable[[Episode], list[Episode]]] | None = None
    networks: Sequence[str] = ()
    signature: NetworkSignature | dict[str, NetworkSignature] | None = None
    init_from: str | dict[str, str] | None = None
    freeze: str | Sequence[str] = ()
    seed: int = 0
    _position = Position()  # That of schedules outside a run, where a curriculum is at its last stage.
    _is_complete = False

    def __post_init__(self) -> None:
        self.seed = check_count('seed', self.seed, 0)
        if self.freeze and self.init_from is None:
            raise UsageError('Frozen layers would keep their random weights. Give --init_from with --freeze.')
        self._names = _check_names(self.networks)
        for name in ('agent', 'evaluation_agent', 'opponent'):
            agent = getattr(self, name)
            if agent is not None and (isinstance(agent, type) or not hasattr(agent, 'act')):
                raise wrong_value(f'Experiment.{name}', 'an agent, such as @PolicyAgent()', agent)

    @functools.cached_property
    def dataset(self) -> Dataset | None:
        """The files that `data` names, if it names any."""
        return None if self.data is None or callable(self.data) else open_dataset(self.data)

    @functools.cached_property
    def shifted_action_space(self) -> Any:
        """The action space of the environment that is played in, if it does not count from 0."""
        if self.env is None or (self.agent is None and not self.evaluation_episodes):
            return None
        env = self.make_env()
        close_env(env)
        return None if action_facts(env.action_space)['action_start'] is None else env.action_space

    def _with_stated_actions(self, signature: NetworkSignature) -> NetworkSignature:
        """Adds the action space of the environment that is played in, or else that which the data states."""
        space = self.dataset and self.dataset.action_space
        if self.env is not None and (self.agent is not None or self.evaluation_episodes):
            close_env(env := self.make_env())
            space = env.action_space
        return signature if space is None else with_action_space(signature, space)

    def stored_episodes(self, description: str | None = None) -> Iterator[Episode]:
        """Yields the episodes of `data`.

        Args:
            description: The label of a progress bar to show on a terminal; `None` shows no bar.
        """
        return self._episodes(description, self._data_limit())

    def _data_limit(self) -> int | None:
        return self.max_data_episodes and check_count('max_data_episodes', self.max_data_episodes)

    def _episodes(self, description: str | None, limit: int | None) -> Iterator[Episode]:
        episodes = self.data() if callable(self.data) else self.dataset or ()
        episodes = itertools.islice(episodes, limit)
        if description and sys.stderr.isatty():
            total = limit or (self.dataset and self.dataset.n_episodes)
            episodes = tqdm.tqdm(episodes, description, total, unit=' episodes', leave=False, delay=0.5)
        for episode in episodes:
            if self.shifted_action_space is not None:  # Few files can say where their actions start.
                episode = dataclasses.replace(episode, **action_facts(self.shifted_action_space))
            if self.solved_threshold is not None:
                solved = bool((episode.return_ or 0) >= self.solved_threshold)
                episode = dataclasses.replace(episode, solved=solved)
            yield episode

    def make_env(self) -> Any:
        """Returns a new environment."""
        if not (isinstance(self.env, str) or callable(self.env)):
            raise UsageError(
                f'There is no environment to play in: Experiment.env is {self.env!r:.60}, and not an id or a '
                'function. Name one, as in --env CartPole-v1.'
            )
        inputs = Inputs(Arguments(open_dataset).from_config().get('inputs'))
        return inputs.wrap(at_present_stage(check_env_fn(self.env), self._position))

    def play(
        self, agent: Agent | None, predictor: Predictors, seed: int, **options: Any
    ) -> Generator[Episode, None, None]:
        """Yields episodes in the experiment's environment, as `iter_episodes` does.

        Args:
            agent: The agent that plays; `None` has the network play alone.
            predictor: The predictor that the agent acts on, a dict of them for several networks, or `None`.
            seed: The seed of the environments and the agent.
            **options: Further arguments of `iter_episodes`, such as `n_episodes`.
        """
        options = {'n_envs': self.n_envs, 'solved_threshold': self.solved_threshold} | options
        options.setdefault('default_max_steps', self.max_steps)
        return iter_episodes(self.make_env, agent or PolicyAgent(), predictor, seed=seed, **options)

    def collect(self, predictor: Predictors, seed: int, indices: range | None = None) -> Iterator[Episode]:
        """Yields the episodes that `agent` plays for one epoch.

        Args:
            predictor: The predictor that the agent acts on, a dict of them for several networks, or `None`.
            seed: The seed of the environments and the agent.
            indices: Which of the epoch's episodes to play, by number; `None` for all `episodes_per_epoch`.
        """
        indices = indices or range(check_count('episodes_per_epoch', self.episodes_per_epoch))
        options = {'first_episode': indices.start, 'n_episodes': len(indices), 'max_steps': self.max_steps}
        return self.play(self.agent, predictor, seed, n_steps=self.group_steps, **options | self._opening())

    def _opening(self) -> dict[str, Any]:
        return {'random_opening': self.random_opening} if self.random_opening else {}

    def evaluate(self, predictor: Predictors, seed: int, n_episodes: int | None = None) -> Metrics:
        """Plays an evaluation, and returns its statistics as `summarize` gives them.

        Args:
            predictor: The predictor that the agent acts on, a dict of them for several networks, or `None`.
            seed: The seed of the environments and the agent.
            n_episodes: How many episodes to play; `None` for `evaluation_episodes`.
        """
        n_episodes = check_count('n_episodes', self.evaluation_episodes if n_episodes is None else n_episodes)
        return summarize(self._play_evaluation(predictor, seed, range(n_episodes)))

    def _play_evaluation(self, predictor: Predictors, seed: int, indices: range) -> Iterable[Episode]:
        options: dict[str, Any] = {'first_episode': indices.start, 'n_episodes': len(indices)}
        if self.opponent is None:
            return self.play(self.evaluation_agent, predictor, seed, **options)
        players = self.evaluation_agent or PolicyAgent(), self.opponent
        options |= {'n_envs': self.n_envs, 'default_max_steps': self.max_steps}
        return play_match(self.make_env, *players, predictor, seed=seed, **options)

    def build_network(self, signature: NetworkSignature | None = None, name: str = '') -> KerasNetwork:
        """Returns an untrained network.

        Args:
            signature: The network's signature; `None` for the experiment's own, which by default is inferred.
            name: With several `networks`, the name of the one to build.
        """
        with self._completed(None, signature is None) as experiment, scope(name):
            signature = signature or experiment._with_stated_actions(experiment._find_signature(name))
            return KerasNetwork(signature, **self._seed_for(KerasNetwork))

    @naming_inherited()
    def build_run(self, output_dir: Path, **options: Any) -> Run:
        """Returns the `Run`, ready to start or to resume.

        Args:
            output_dir: The run's folder. If it holds checkpoints, the run resumes from them.
            **options: Further arguments of `Run`, such as `workers`.
        """
        explained_dir = None if self._is_complete else output_dir
        with (
            explaining_new_data(explained_dir, lambda: self.dataset),
            self._completed(output_dir) as experiment,
        ):
            return experiment._build_run(output_dir, options)

    def as_bound(self) -> Self:
        """Returns a copy that adds no defaults to the config, and that opens its data anew."""
        twin = copy.copy(self)
        for name in ('dataset', 'shifted_action_space'):
            vars(twin).pop(name, None)
        twin._is_complete = True
        return twin

    @contextlib.contextmanager
    def _completed(self, output_dir: Path | None, is_open: bool = True) -> Iterator[Self]:
        """Inside it, gin and the experiment that it gives have the data's defaults, if they take any."""
        if self._is_complete or not (is_open and takes_defaults(self)):
            yield self
            return
        with OwnConfig().held():
            added = bind_as_command(self.as_bound(), Experiment, output_dir)
            Experiment()  # Has gin read the bindings that stand for this one's arguments.
            vars(completed := self.as_bound()).update(added)
            yield completed

    def _build_run(self, output_dir: Path, options: dict[str, Any]) -> Run:
        fills = self.data is not None and self.demonstrations_fn is None
        if self.agent is None and not fills:
            raise UsageError(
                'The config has no source of episodes. Give --data PATH or --env ID. With targets of your '
                'own, bind Experiment.agent too, as the config cartpole does.'
            )
        run = Arguments(Run, **options)
        has_workers = run.workers or run.ray_address or run.asynchronous
        if has_workers and Arguments(iter_episodes).sets_any('observers'):
            raise UsageError(
                'iter_episodes.observers would run in every worker at once, and again for work that is '
                'redone. Use no workers, or watch the episodes from SupervisedTrainer.prepare.'
            )
        if (
            self.group_steps
            and run.collect_steps
            and (run.workers - 1) * self.group_steps >= run.collect_steps
        ):
            warnings.warn(
                f'Groups of {self.group_steps:,} steps leave some of the {run.workers} workers idle. Raise '
                'Run.collect_steps, or lower Experiment.group_steps.',
                stacklevel=1,
            )
        if self.agent is not None:
            check_stages(self.make_env, is_replayed=_kind_of(self.reanalysis_fn) is Reanalysis)
        player = copy.copy(self)  # For the workers, which have no use for the stored episodes.
        vars(player).update(data=None, dataset=None, demonstrations_fn=None)
        if self.group_steps and run.collect_steps:
            player.group_steps = min(self.group_steps, run.collect_steps)
        collect_fn = evaluate_fn = None
        if self.agent is not None:
            n_episodes = check_count('episodes_per_epoch', self.episodes_per_epoch)
            collect_fn = self._in_groups(player.collect, n_episodes, self.agent)
            options = run.unless_bound(rating=self._rating(run)) | options
        if self.env is not None and check_count('evaluation_episodes', self.evaluation_episodes, 0):
            agents = self.evaluation_agent, self.opponent
            evaluate_fn = self._in_groups(player._play_evaluation, self.evaluation_episodes, *agents)
            evaluate_fn = dataclasses.replace(evaluate_fn, n_to_confirm=self.confirmation_episodes)
        networks = {name: self.build_network(name=name) for name in self._names}
        if self.init_from is not None and not RunFolder(output_dir).has_results():
            taken = warm_start(networks, self.init_from, freeze=self.freeze)
            sources = self.init_from.values() if isinstance(self.init_from, dict) else [self.init_from]
            for source in sources:
                if self.dataset is not None and isinstance(source, str | os.PathLike):
                    check_columns(source, self.dataset)
            if run.progress:
                print(f'Starting from {self.init_from}\n{taken}', flush=True)
        trainers = {name: self._build_trainer(name, networks, output_dir) for name in self._names}
        return Run(
            trainers.get('', trainers),
            networks.get('', networks),
            collect_fn,
            output_dir,
            evaluate_fn=evaluate_fn,
            fill_fn=self._intake(),
            **self._seed_for(Run) | options,
        )

    def _rating(self, run: Arguments) -> SelfRating:
        """Returns one with an eighth as many games as are played to train on, which keeps it cheap."""
        per_epoch = check_count('collect_episodes', run.collect_episodes or self.episodes_per_epoch)
        n_played = check_count('evaluate_every', run.evaluate_every) * per_epoch
        n_games = min(max(n_played // 8, 8), 256)
        return SelfRating(self.make_env, **Arguments(SelfRating).unless_bound(n_games=n_games))

    def _in_groups(self, play: Callable[..., Any], n_episodes: int, *agents: Agent | None) -> InGroups:
        stateful: list[Any] = [agent for agent in agents if isinstance(agent, Stateful)]
        return InGroups(_WithAgents(play, stateful) if stateful else play, n_episodes, self.group_size)

    def _build_trainer(
        self, name: str, networks: dict[str, KerasNetwork], output_dir: Path
    ) -> SupervisedTrainer:
        with scope(name):
            trainer = Arguments(SupervisedTrainer)
            if self.agent is not None:
                check_symmetries(trainer, self.make_env)
            options = self._seed_for(SupervisedTrainer)
            if self.demonstrations_fn is not None:
                options['demonstrations'] = self.demonstrations_fn(self.stored_episodes('Reading'))
            if self.agent is None and not trainer.sets_any('replay_buffer'):
                options |= trainer.unless_bound(replay_buffer_capacity=MAX_CAPACITY)
            if self.data is not None and not trainer.sets_any(*_BUFFER_CHOICES):
                directory = f'{output_dir}/replay-{name}' if name else f'{output_dir}/replay'
                limit = 1 << 26 if self.agent is None else 1 << 29  # An agent's rows keep being replaced.
                options |= trainer.unless_bound(
                    replay_buffer_directory=directory, replay_buffer_memory_limit=limit
                )
            if name in ('', AGENT) and self.reanalysis_fn is not None:
                options['prepare'] = self._with_reanalysis(self.reanalysis_fn, networks)
            return SupervisedTrainer(networks[name].signature, **options)

    def _with_reanalysis(self, reanalysis_fn: Callable[..., Any], networks: dict[str, KerasNetwork]) -> Chain:
        """Returns the trainer's `prepare`, after reanalysis, which needs episodes as they were played."""
        trainer = Arguments(SupervisedTrainer)
        if self.agent is None or trainer.validation_fraction:
            raise UsageError(
                'Experiment.reanalysis_fn needs Experiment.agent to search with, and no validation_fraction, '
                'since held-out episodes would come back to be trained on.'
            )
        network = networks.get('', networks)
        options = self._seed_for(_kind_of(reanalysis_fn)) | self._opening()
        reanalysis = reanalysis_fn(self.make_env, self.agent, network, **options)
        prepare = trainer.prepare
        return Chain([reanalysis] if prepare is None else [reanalysis, prepare])

    def _seed_for(self, target: type) -> dict[str, Any]:
        return Arguments(target).unless_bound(seed=self.seed)

    def _find_signature(self, name: str) -> NetworkSignature:
        if isinstance(self.signature, dict):
            given = self.signature.get(name)
        else:
            given = self.signature if name in ('', AGENT) else None
        if given is not None:
            return given
        trainer = Arguments(SupervisedTrainer)
        episode = self._first_episode()
        episode = next(iter(prepared(episode, [trainer.prepare])), episode)
        agent_info = episode.transition_batch.agent_info
        # No network has played yet, so there is no recorded state for a recurrent one.
        if Arguments(input_state).sets_any('size') and STATE not in agent_info:
            state = input_state(episode, stored=False)  # type: ignore[call-arg]
            episode = episode.with_steps(agent_info=agent_info | {STATE: state})
        return infer_signature(episode, trainer.input, trainer.target)

    def _first_episode(self) -> Episode:
        if self.agent is not None:
            return next(self.play(self.agent, None, self.seed, n_episodes=1, max_steps=2))
        for episode in self.stored_episodes():
            return episode
        raise UsageError('The data holds no whole episode to train on.')

    def _intake(self) -> DataIntake | None:
        is_demonstrations = self.demonstrations_fn is not None
        if self.data is None or (is_demonstrations and self.dataset is None):
            return None
        read = functools.partial(self._episodes, 'Reading', None)
        return DataIntake(read, self.dataset, self._data_limit(), self.agent is None, is_demonstrations)


def _kind_of(reanalysis_fn: Any) -> Any:
    """Returns the built-in reanalysis whose seed and limits apply to this one, or `None` for none."""
    is_latent = isinstance(reanalysis_fn, type) and issubclass(reanalysis_fn, LatentReanalysis)
    return reanalysis_fn and (LatentReanalysis if is_latent else Reanalysis)


def _check_names(names: Any) -> list[str]:
    """Returns the names of a run's networks. A lone network has the name '', and no scope."""
    is_valid = isinstance(names, list | tuple) and all(
        isinstance(name, str) and re.fullmatch(r'[A-Za-z_]\w*', name) for name in names
    )
    if not is_valid or len(set(names)) < len(names) or (names and AGENT not in names):
        expected = f"distinct names, one of them '{AGENT}' for the network that agents act on"
        raise wrong_value('Experiment.networks', f"{expected}, as in ('{AGENT}', 'model')", names)
    return list(names) or ['']


@dataclasses.dataclass(eq=False)
class _WithAgents:
    """A function that plays, whose state is that of its agents."""

    play: Callable[..., Any]
    agents: Sequence[Stateful]

    def __call__(self, *arguments: Any) -> Any:
        return self.play(*arguments)

    def get_state(self) -> dict[str, Any]:
        return {'agents': [agent.get_state() for agent in self.agents]}

    def set_state(self, state: dict[str, Any]) -> None:
        for agent, own in zip(self.agents, state['agents'], strict=True):
            agent.set_state(own)
