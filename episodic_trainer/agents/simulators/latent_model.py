"""Planning in a network's own latent states, as MuZero does."""

from collections.abc import Generator, Sequence
from typing import Any

import numpy as np

from episodic_trainer.agents import choices
from episodic_trainer.agents.simulators.model import Outcome
from episodic_trainer.agents.simulators.steppers import Game, Oracle, Seats
from episodic_trainer.config.registry import configurable
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.players import PLAYER_REWARDS, from_seat
from episodic_trainer.core.protocols import Request, Situation
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import NetworkSignature
from episodic_trainer.envs.array_steps import Steps
from episodic_trainer.functions.episode_fields import one_hot
from episodic_trainer.support.imports import gym

REPRESENTATION, DYNAMICS, PREDICTION = 'representation', 'dynamics', 'prediction'
_SURE = 0.9  # A less likely end is left to the value of the next latent, which has learned to allow for it.


@configurable
class LatentModel:
    """Plans through three entry points of the agent's network, and never copies or steps the environment.

    | Entry point      | Takes                           | Gives                                     |
    |------------------|---------------------------------|-------------------------------------------|
    | 'representation' | The observation                 | A latent: one array                       |
    | 'dynamics'       | 'latent', and 'action', one-hot | The next 'latent', 'reward', 'next_mover' |
    | 'prediction'     | A latent                        | The heads that the search reads           |

    'reward' is shaped like 'value'. 'next_mover' has the probabilities that the episode ends, that the same
    player moves again, that the next one does, and so on. `latent_network` builds all this.

    The model is deterministic, and allows every action after the first. A state counts as terminal once the
    end has a probability of 0.9. Without a predictor, every reward is 0 and no state is terminal.
    """

    entry_point = PREDICTION

    def start(self, situation: Situation) -> Generator[Request, PyTree, tuple[np.ndarray, int]]:
        """Returns the present state: the observation's latent, and the player to move.

        Args:
            situation: What the agent was given for this move.
        """
        if 'latent_game' not in situation.memory:
            space, seats = situation.env.action_space, Seats(situation.info)
            check_actions(space)
            game = Game(int(space.n), int(space.start), seats.n_players, seats.n_values)
            check_network(situation.signature, game)
            situation.memory['latent_game'] = game, seats
        player = situation.memory['latent_game'][1].of(situation.info)
        if situation.signature is None:
            return np.zeros(1, np.float32), player
        return (yield Request(situation.observation, entry_point=REPRESENTATION)), player

    def step(
        self, situation: Situation, states: Sequence[Any], actions: Sequence[PyTree]
    ) -> Generator[Request, PyTree, list[Outcome]]:
        """Returns what the dynamics predict for each action. An outcome's observation is the next latent.

        Args:
            situation: The one that `start` was given.
            states: Results of `start`, or the states of earlier outcomes.
            actions: One of the environment's actions for each state.
        """
        game, seats = situation.memory['latent_game']
        latents, movers = map(np.array, zip(*states, strict=True))
        outputs = None
        if situation.signature is not None:
            inputs = _inputs(latents, np.array(actions), game)
            outputs = yield Request(inputs, batched=True, entry_point=DYNAMICS)
        steps = _steps(outputs, latents, movers, game)
        names, outcomes = {seat: name for name, seat in seats.items()}, []
        for row, (latent, player) in enumerate(zip(steps.observations, steps.states['player'], strict=True)):
            info, rewards = {}, steps.rewards[row]
            if 'player' in situation.info:
                info['player'] = names.get(player, int(player))  # It may not have met the other yet.
            if PLAYER_REWARDS in situation.info:
                info[PLAYER_REWARDS] = rewards
            reward = float(rewards[movers[row] if game.n_values > 1 else 0])
            outcomes.append(Outcome((latent, player), latent, reward, steps.terminated[row], False, info))
        return outcomes


class LatentStepper:
    """Does what a `LatentModel` does, for all the states of many tree searches in one call."""

    def __init__(self, game: Game, oracle: Oracle, signature: NetworkSignature | None) -> None:
        self._game, self._oracle, self._has_network = game, oracle, signature is not None

    def step(
        self, trees: np.ndarray, states: np.ndarray, actions: np.ndarray, seeds: np.ndarray
    ) -> Generator[Request, PyTree, Steps]:
        latents, outputs = np.ascontiguousarray(states['latent']), None
        if self._has_network:
            outputs = yield from self._oracle.ask(_inputs(latents, actions, self._game), DYNAMICS)
        return _steps(outputs, latents, states['player'], self._game)


def latent_states(latents: np.ndarray, players: np.ndarray) -> np.ndarray:
    """Returns a `LatentStepper`'s `[B]` states."""
    states = np.empty(len(latents), [('latent', np.float32, latents.shape[1:]), ('player', np.int64)])
    states['latent'], states['player'] = latents, players
    return states


def _inputs(latents: np.ndarray, actions: np.ndarray, game: Game) -> PyTree:
    return {'latent': latents, 'action': one_hot(actions - game.first_action, game.n_actions)}


def _steps(outputs: PyTree, latents: np.ndarray, movers: np.ndarray, game: Game) -> Steps:
    """Reads the `outputs` of the dynamics, or `None`, for states that have these latents and movers."""
    if outputs is None:
        rewards, ends, turns = np.zeros((len(latents), game.n_values)), np.zeros(len(latents), bool), 1
    else:
        latents, rewards, chances = outputs['latent'], outputs['reward'].astype(float), outputs['next_mover']
        if not np.isfinite(rewards.sum() + chances.sum()):
            raise choices.diverged('The dynamics predict NaN or infinity')
        ends, turns = chances[:, 0] >= _SURE, chances[:, 1 : 1 + game.n_players].argmax(1)
    if game.n_values > 1:
        rewards = np.ascontiguousarray(from_seat(rewards, -movers))
    players = (movers + turns) % game.n_players
    return Steps(latent_states(latents, players), latents, rewards, ends, None, players)


def check_actions(space: Any) -> None:
    """Refuses an action space that is not one discrete choice."""
    if not isinstance(space, gym.spaces.Discrete):
        raise UsageError(
            f'Planning in a latent model needs Discrete actions, but they are {space!r:.120}. Wrap the '
            'environment to take one discrete action, or give --env without a config, for Q-learning.'
        )


def check_network(signature: NetworkSignature | None, game: Game) -> None:
    """Refuses a network whose entry points are not those that `LatentModel` describes."""
    if signature is None:
        return
    entries = signature.entry_points
    if missing := [name for name in (REPRESENTATION, DYNAMICS, PREDICTION) if name not in entries]:
        raise UsageError(
            f'LatentModel needs the entry points {missing}, which the network lacks. Build it with '
            'model_fn=latent_network. An export holds no entry points: plan with the run or a checkpoint.'
        )
    if masked := [head.path for head in entries[PREDICTION].heads if head.mask_mode == 'legal']:
        raise UsageError(
            f"The head '{masked[0]}' has the mask_mode 'legal', but legal moves are unknown in imagined "
            'states, so a LatentModel needs a head that has learned to avoid the others. Remove that mask.'
        )
    latent, dynamics = getattr(entries[REPRESENTATION].output, 'shape', None), entries[DYNAMICS]
    takes = {path: x.shape for path, x in zip(dynamics.input_structure.paths, dynamics.inputs, strict=True)}
    gives = {head.path: head.output.shape for head in dynamics.heads}
    n_movers = max([1 + game.n_players, *gives.get('next_mover', ())])
    inputs = {'latent': latent, 'action': (game.n_actions,)}
    outputs = {'latent': latent, 'reward': (game.n_values,), 'next_mover': (n_movers,)}
    if takes != inputs or not outputs.items() <= gives.items():
        raise UsageError(
            f"In this environment, the entry point '{DYNAMICS}' must take {inputs} and give {outputs}, where "
            f"the latent is the one array that '{REPRESENTATION}' gives. It takes {takes} and gives {gives}."
        )
