"""Completing a config that names little more than an environment."""

from episodic_trainer.config.active import bind, written_values
from episodic_trainer.config.bindings import Config
from episodic_trainer.runs.defaults.env_defaults import lacks_recipe, with_env_defaults
from episodic_trainer.runs.defaults.env_survey import survey_env
from episodic_trainer.runs.defaults.recipes.in_latents import plans_in_latents
from episodic_trainer.runs.experiment import Experiment


def bind_env_defaults(*, always: bool = False) -> list[str]:
    """Completes the present gin config as `train --env` does, and returns lines that explain its choices.

    It acts on a config that names an environment but no agent, data or targets, and on one that plans in a
    `LatentModel`. Bindings that are already set stay as they are. If there is nothing to complete, the result
    is empty.

    Args:
        always: Whether to complete the config even if it has an agent or targets.
    """
    given = Config(values=written_values())
    if not (always or lacks_recipe(given) or plans_in_latents(given)):
        return []
    config, reasons = with_env_defaults(given, survey_env(Experiment()))
    bind(config.without(given.values).values)
    return [f'  {topic + ":":14}{words}' for topic, words in reasons.items()]
