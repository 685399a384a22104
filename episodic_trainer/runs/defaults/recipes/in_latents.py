"""What a config that plans in a latent model, such as `muzero`, takes from its environment."""

import math
from typing import Any

from episodic_trainer.collection.latent_reanalysis import LatentReanalysis
from episodic_trainer.config.bindings import Config, Reference
from episodic_trainer.envs.names import ENV
from episodic_trainer.networks.models.latent import latent_network
from episodic_trainer.runs.defaults.recipes.recipe import Recipe, Task, rounded

_BUFFER_BYTES, _KEPT_BYTES = 1 << 30, 1 << 28
_SMALL_BOARD = 16  # Cells. Dense layers learn such a board sooner than convolutions do.


def plans_in_latents(config: Config) -> bool:
    """Says whether a config names an environment, and a `latent_network` to learn it with."""
    has_env = config.expand(config.values.get(ENV)) is not None
    return has_env and config.referent('KerasNetwork.model_fn') == latent_network.__name__


def latent_search(task: Task) -> Recipe:
    """Returns the encoder, the sizes of an epoch and of the stores, and a game's opponent."""
    size = sum(each.leaf.dtype.itemsize * math.prod(each.leaf.shape) for each in task.inputs)
    size += 8 * int(task.survey.action_space.n)
    n_windows = _BUFFER_BYTES / (size * task.setting('windows.length', 1))
    values: dict[str, Any] = {
        'SupervisedTrainer.replay_buffer_capacity': int(rounded(min(20_000, n_windows)))
    }
    if task.given.referent('Experiment.reanalysis_fn') == LatentReanalysis.__name__:
        values['LatentReanalysis.capacity'] = int(rounded(min(100_000, _KEPT_BYTES / size)))
    n_episodes = task.setting('Experiment.episodes_per_epoch', task.n_episodes(4000, 8, 128))
    values |= {f'Experiment.{name}': n_episodes for name in ('episodes_per_epoch', 'group_size')}
    values['Experiment.n_envs'] = 128  # An epoch's searches share each call of the network.
    if task.has_pictures or task.board_size > _SMALL_BOARD:
        values['latent_network.encoder'] = Reference('@convnet')
        values |= {'convnet.n_layers': 2, 'convnet.n_filters': 24, 'convnet.hidden_sizes': (128,)}
    if task.survey.n_players > 1:
        values['Experiment.opponent'] = Reference('@RandomAgent()')  # A search would copy the environment.
        values['Experiment.evaluation_episodes'] = 100
    return Recipe('planning in a learned latent model', Config(values=values), {})
