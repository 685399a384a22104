"""Taking a run's vital signs in each epoch, from a few of its steps and rows."""

import contextlib
import dataclasses
import functools
import pathlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from episodic_trainer.agents.search.witness import note_search, noting_searches
from episodic_trainer.core import pytree
from episodic_trainer.core.batches import Batch
from episodic_trainer.core.episodes import Episode, Transition
from episodic_trainer.core.hooks import walk
from episodic_trainer.core.protocols import AGENT, Metrics, Predicts, provides
from episodic_trainer.inference.predictor import Predictor
from episodic_trainer.networks.network import KerasNetwork
from episodic_trainer.networks.readings import HeadTraits, gradient_norm, head_traits
from episodic_trainer.runs.metrics import prefixed
from episodic_trainer.runs.symmetry_check import leaves_space, moves_openings, moves_starts
from episodic_trainer.runs.vitals.heads import HeadRows, head_rows
from episodic_trainer.runs.vitals.predictions import keep_predictions
from episodic_trainer.runs.vitals.record import Discounts, Observed
from episodic_trainer.runs.vitals.search import Plays, is_game, search_of, search_shift, try_search, unwrapped
from episodic_trainer.trainers.infer_interface import own_input, own_prepare
from episodic_trainer.trainers.probe import Probe

_N_EPISODES, _N_STEPS = 16, 32  # Of each epoch's first episodes, so many steps are kept.
_N_OPENINGS = 128  # The episodes at a run's start by which its symmetries are checked.
_TRIAL_EPISODES = 8, 64
_OVERTIME = 0.02  # The share of a time limit that the trial may add.
_PREDICTION_SECONDS = 3, 20  # For finding episodes to predict, and again for predicting them.


class Vitals:
    """Gives a run's metrics of how learning goes, and keeps its `Observed`. It changes no result.

    Users' networks, episodes and functions may be anything. What cannot be measured of them is left out.
    """

    def __init__(
        self,
        run_dir: pathlib.Path,
        trainers: Mapping[str, Any],
        networks: Mapping[str, Any],
        collect_fn: object,
    ) -> None:
        self._run_dir, self._networks = run_dir, networks
        probes = {name: getattr(trainer, 'probe', None) for name, trainer in trainers.items()}
        self._probes = {name: probe for name, probe in probes.items() if isinstance(probe, Probe)}
        self._acting = AGENT if AGENT in networks else next(iter(networks), '')
        self._experiment = next((each for each in walk(collect_fn) if provides(each, Plays)), None)
        self._traits: dict[str, list[HeadTraits]] = {}
        self._searches: dict[str, float] = {}
        self._compared: dict[str, float] = {}
        self._discounts: list[Discounts] = []
        self._steps: list[Transition] = []
        self._openings: list[Episode] = []
        self._n_episodes = self._n_checked = 0
        self._is_game = False
        self._predictor: Any = None
        self._written: Observed | None = None
        self._plays = collect_fn is not None
        self._note_own_code()

    def _note_own_code(self) -> None:
        """Has checkpoints say which of the user's functions stand between an observation and a network."""
        for name, probe in self._probes.items():
            network = self._networks[name]
            prepare = '' if self._plays else own_prepare(probe.prepare)  # An agent sees no prepared episode.
            names = {'own_input': own_input(probe.input), 'own_prepare': prepare}
            if any(names.values()) and isinstance(network, KerasNetwork):
                network.signature = network.signature.with_interface(**names)

    @contextlib.contextmanager
    def collecting(self, predictor: Any) -> Iterator[None]:
        """Inside it, `predictor` plays an epoch's episodes, and each is given to `add`."""
        self._predictor = predictor.get(self._acting) if isinstance(predictor, dict) else predictor
        self._searches, self._steps, self._n_episodes = {}, [], 0
        with noting_searches(self._searches):
            if self._experiment is not None:  # Its searches may run elsewhere, on workers.
                note_search(unwrapped(self._experiment.agent))
            yield

    def add(self, episode: Any) -> None:
        self._n_episodes += 1
        if self._n_episodes > _N_OPENINGS or not isinstance(episode, Episode):
            return
        with _if_possible():
            steps = episode.transition_batch
            if self._n_episodes <= _N_EPISODES:
                spaced = np.arange(0, len(episode), -(-len(episode) // _N_STEPS))
                self._steps.append(pytree.take(steps._replace(next_observation=None, discount=None), spaced))
            if len(self._openings) < (_N_OPENINGS if self._symmetries else 1):
                self._openings.append(dataclasses.replace(episode, transition_batch=pytree.take(steps, [0])))
                self._is_game |= is_game(episode)

    @functools.cached_property
    def _symmetries(self) -> list[Any]:
        return [symmetry for probe in self._probes.values() for symmetry in probe.symmetries()]

    def read(self, metrics: Mapping[str, Any]) -> Metrics:
        """Returns what to add to an epoch's `metrics`, and brings the folder's record up to date."""
        observed = Observed(
            is_game=self._is_game, has_demonstrations=any(x.has_demonstrations for x in self._probes.values())
        )
        found: Metrics = {}
        with _if_possible():
            found |= prefixed(self._read_play(observed), 'collect')
        with _if_possible():
            observed.symmetry = self._earlier_evidence(metrics['epoch']) or self._check_symmetries()
        for name, network in self._networks.items():
            if (norm := gradient_norm(network)) is not None:
                found |= prefixed({'gradient_norm': norm}, 'train', name)
            if name in self._probes and provides(network, Predicts):
                with _if_possible():
                    found |= prefixed(self._read_training(name, observed), 'train', name)
                with _if_possible():
                    found |= prefixed(self._read_validation(name), 'valid', name)
        if observed != self._written:
            observed.write(self._run_dir)
            self._written = observed
        return {name: value for name, value in found.items() if name not in metrics}

    def _read_play(self, observed: Observed) -> Metrics:
        if not self._steps:
            return {}
        paths = self._predictor.signature.output_structure.paths
        # Only a search records the qualities of actions without a head for them.
        is_implied = 'qualities' in self._steps[0].agent_info and 'qualities' not in paths
        is_declared = self._experiment is not None and search_of(self._experiment) is not None
        observed.has_search = bool(self._searches) or is_implied or is_declared
        searches: dict[str, float] = {}
        if self._experiment is not None:
            with noting_searches(searches):
                note_search(unwrapped(self._experiment.evaluation_agent))
        searches |= self._searches
        if searches != self._compared:  # Only a schedule changes them, and may change the targets' too.
            self._compared, targets = searches, self._target_discount()
            self._discounts = [Discounts(k, v, *targets) for k, v in searches.items()] if targets else []
        observed.discounts = self._discounts
        if not (self._searches or is_implied) or not isinstance(self._predictor, Predictor):
            return {}
        return search_shift(self._predictor, pytree.concatenate(self._steps))

    def _target_discount(self) -> tuple[str, str, float] | None:
        """Returns the head that searches read, the function that makes its targets, and its discount."""
        paths, probe = self._predictor.signature.output_structure.paths, self._probes.get(self._acting)
        head = next((each for each in ('value', 'qualities') if each in paths), None)
        if head is None or probe is None or not (found := probe.discount(head, self._openings[0])):
            return None
        return head, *found

    def _earlier_evidence(self, epoch: int) -> str:
        earlier = self._written or (Observed.read(self._run_dir) if epoch > 1 else None)
        return earlier.symmetry if earlier else ''

    def _check_symmetries(self) -> str:
        if not self._steps or not self._symmetries or self._n_checked == len(self._openings):
            return ''
        is_first, self._n_checked = not self._n_checked, len(self._openings)
        if (
            is_first
            and self._experiment
            and (found := leaves_space(self._symmetries, self._experiment.make_env))
        ):
            return found
        starts = pytree.stack([pytree.take(each.transition_batch.observation, 0) for each in self._openings])
        visited = pytree.concatenate([steps.observation for steps in self._steps])
        evidence = (
            moves_starts(x, starts, visited) or moves_openings(x, self._openings) for x in self._symmetries
        )
        return next(filter(None, evidence), '')

    def _heads(self, name: str, rows: Batch) -> list[HeadRows]:
        network = self._networks[name]
        if name not in self._traits:
            self._traits[name] = head_traits(network, network.signature)
        return head_rows(network, self._traits[name], rows)

    def _read_training(self, name: str, observed: Observed) -> Metrics:
        rows = self._probes[name].trained
        if rows is None:
            return {}
        heads = self._heads(name, rows)
        observed.unreachable += filter(None, (each.unreachable(name) for each in heads))
        observed.not_distributions += filter(None, (each.not_distribution(name) for each in heads))
        inputs_vary = any((leaf != leaf[0]).any() for leaf in pytree.leaves(rows.input))
        if inputs_vary and {each.is_constant() for each in heads} - {None} == {True}:
            observed.constant.append(name)
        metrics = _explained_variances(heads)
        for each in heads:
            if (each.head.path == 'policy' or len(heads) == 1) and (entropy := each.entropy()) is not None:
                metrics[_named(each, 'entropy')] = entropy
        return metrics

    def _read_validation(self, name: str) -> Metrics:
        parts = self._probes[name].held_out
        if not parts:
            return {}
        return _explained_variances(self._heads(name, parts[0].map(lambda *x: np.concatenate(x), *parts[1:])))

    def conclude(self, last: Mapping[str, Any], predictor: Callable[[], Any], minutes: float | None) -> None:
        """Keeps a trial of the `last` epoch's network with and without its search, if this start has played.

        It takes about as long as an epoch's play, and is left out if a limit of `minutes` would notice that.
        A run that only reads files keeps the network's actions on a few of their episodes instead.
        """
        if not self._plays:
            with _if_possible(), warnings.catch_warnings(action='ignore'):  # The data has had its say.
                self._keep_predictions(last, predictor, minutes)
        n_played, self._n_episodes = self._n_episodes, 0
        if self._experiment is None or not n_played or search_of(self._experiment) is None:
            return
        if minutes is None or last['time/collect'] <= _OVERTIME * 60 * minutes:
            n_episodes = int(np.clip(n_played, *_TRIAL_EPISODES))
            with _if_possible():  # The network may have no head to act on alone.
                try_search(self._experiment, predictor(), last['epoch'], n_episodes, seed=0).write(
                    self._run_dir
                )

    def _keep_predictions(
        self, last: Mapping[str, Any], predictor: Callable[[], Any], minutes: float | None
    ) -> None:
        name, (least, most) = self._acting, _PREDICTION_SECONDS
        seconds = most if minutes is None else min(most, max(least, _OVERTIME * 30 * minutes))
        keep_predictions(
            self._run_dir,
            last['epoch'],
            name,
            self._networks[name].signature,
            lambda: predictor()[name] if name else predictor(),
            seconds,
            has_held_out=bool(self._probes[name].held_out),
        )


def _explained_variances(heads: list[HeadRows]) -> Metrics:
    shares = {_named(each, 'explained_variance'): each.explained_variance() for each in heads}
    return {name: share for name, share in shares.items() if share is not None}


def _named(rows: HeadRows, quantity: str) -> str:
    return f'{rows.head.path}/{quantity}'.removeprefix('/')


@contextlib.contextmanager
def _if_possible() -> Iterator[None]:
    """A measurement must never end a run, or fill its log with warnings."""
    with contextlib.suppress(Exception), np.errstate(all='ignore'):
        yield
