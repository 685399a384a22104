"""Whether an environment's spaces fit a network or a data set. Each function says why not, or returns ''."""

from typing import Any

import numpy as np

from episodic_trainer.agents.action_heads import one_step
from episodic_trainer.agents.observing import Observer
from episodic_trainer.config.active import Arguments
from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.head_kinds import ActionValueKind, CategoricalKind
from episodic_trainer.core.protocols import AGENT
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import NetworkSignature, TensorSignature, without_text
from episodic_trainer.envs.spaces import leaf_spaces, space_signature, space_tree
from episodic_trainer.envs.variables import space_text
from episodic_trainer.runs.experiment import Experiment
from episodic_trainer.support.imports import gym
from episodic_trainer.trainers.supervised import SupervisedTrainer

_ADVICE = 'Name one with the same spaces, or give it the arguments that make them so.'


def network_misfit(env: Any, predictor: Any) -> str:
    """Compares the observations with the network's input, and the actions with the head that chooses them."""
    if predictor is None:
        return ''
    signature = (predictor[AGENT] if isinstance(predictor, dict) else predictor).signature
    if problem := _observation_misfit(env.observation_space, signature):
        return problem
    heads, space = {head.path: head for head in signature.heads}, env.action_space
    if head := heads.get('policy') or heads.get('qualities'):
        head = one_step(signature, head)[0]
        is_choice = head.path == 'qualities' or isinstance(head.kind, CategoricalKind)
        is_other_count = isinstance(space, gym.spaces.Discrete) and head.output.shape != (space.n,)
        has_levels = isinstance(head.kind, ActionValueKind) and head.kind.is_ordered
        fits_box = head.output.shape[:-1] == space.shape if has_levels else not is_choice
        if is_other_count or (isinstance(space, gym.spaces.Box) and not fits_box):
            gives = f"its head '{head.path}' gives {head.output}"
            return _misfit('the network', 'actions', space, gives)
    return ''


def _observation_misfit(space: Any, signature: NetworkSignature) -> str:
    observer = Observer(signature)
    if not signature.horizons:
        if _are_alike(_taken_part(space_signature(space), observer.taken), observer.taken):
            return ''
        return _misfit('the network', 'observations', space, f'the network takes {_text(observer.taken)}')
    blank = space_tree(space, lambda leaf: '' if leaf.shape is None else np.zeros(leaf.shape, leaf.dtype))
    try:
        observer.see(blank)
    except UsageError as error:
        return f'the network. {error}'
    return ''


def _taken_part(given: PyTree, wanted: PyTree) -> PyTree:
    """Returns those leaves of an observation that an agent would show a network which takes `wanted`."""
    ones, paths = pytree.named_leaves(given), list(pytree.named_leaves(wanted))
    if len(ones) == len(paths) == 1 and '' in (*ones, *paths):
        return dict(zip(paths, ones.values(), strict=True))
    return {path: leaf for path, leaf in ones.items() if path in paths}


def data_misfit(env: Any) -> str:
    """Compares the spaces with those that the config's data states, or else with its first episode."""
    experiment, trainer = Experiment(), Arguments(SupervisedTrainer)
    episode = next(experiment.stored_episodes(), None)
    if episode is None or trainer.sets_any('prepare'):
        return ''
    parts = {'action': episode.transition_batch.action}
    if not trainer.sets_any('input'):  # Such a function may turn the data's observations into anything.
        parts = {'observation': episode.transition_batch.observation} | parts
    for name, rows in parts.items():
        space, stated = getattr(env, f'{name}_space'), getattr(experiment.dataset, f'{name}_space', None)
        rows = without_text(rows)
        found = pytree.tree_map(TensorSignature.of_rows, rows)
        if name == 'action' and episode.action_space_size and isinstance(space, gym.spaces.Discrete):
            found = TensorSignature((), int, episode.action_space_size, int(space.start))
        elif isinstance(stated, gym.spaces.Discrete):
            found = space_signature(stated)
        given = space_signature(space) if name == 'action' else _taken_part(space_signature(space), found)
        if not _are_alike(given, found, is_loose=name == 'action'):
            return _misfit('the data', f'{name}s', space, f"the data's are {_text(found)}")
        leaves = leaf_spaces(space)
        for path, values in pytree.named_leaves(rows).items():
            if isinstance(leaf := leaves.get(path), gym.spaces.Discrete):
                strays = np.setdiff1d(values, np.arange(leaf.start, leaf.start + leaf.n))
                if strays.size:
                    return _misfit('the data', f'{name}s', space, f'the data has {strays[-1]:g}')
            elif name == 'action' and isinstance(leaf, gym.spaces.Box) and episode.action_space_size:
                return _misfit('the data', 'actions', space, "the data's are discrete")
    return ''


def _are_alike(given: PyTree, wanted: PyTree, is_loose: bool = False) -> bool:
    """Compares shapes, and ranges where both have one. If `is_loose`, a number is like a list of one."""

    def alike(one: TensorSignature, other: TensorSignature) -> bool:
        if one.n_values and other.n_values and (one.n_values, one.start) != (other.n_values, other.start):
            return False
        if other.n_values and one.dtype.kind == 'f':
            return False
        return one.shape == other.shape or (is_loose and {one.shape, other.shape} == {(), (1,)})

    ones, others = pytree.named_leaves(given), pytree.named_leaves(wanted)
    return ones.keys() == others.keys() and all(alike(ones[path], others[path]) for path in ones)


def _text(signatures: PyTree) -> str:
    return ', '.join(f'{path} {leaf}'.strip() for path, leaf in pytree.named_leaves(signatures).items())


def _misfit(what: str, part: str, space: Any, other: str) -> str:
    text = _text(space_signature(space)) if part == 'observations' else space_text(space)
    return f'{what}: its {part} are {text}, but {other}. {_ADVICE}'
