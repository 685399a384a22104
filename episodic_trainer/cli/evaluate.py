"""`evaluate`: plays a run's network, or scores it on recorded episodes."""

import argparse
import json

from episodic_trainer.cli.env_flag import in_named_env
from episodic_trainer.cli.evaluate_data import score_on_data
from episodic_trainer.cli.parser import Default
from episodic_trainer.core.errors import UsageError, check_count
from episodic_trainer.runs.saved_run import reopen_run


def main(args: argparse.Namespace) -> None:
    n_episodes = check_count('--n_episodes', args.n_episodes)
    if args.data:
        score_on_data(args, None if isinstance(args.n_episodes, Default) else n_episodes)
        return
    if args.inputs:
        raise UsageError('--inputs chooses keys of the data. Give --data, or leave it out.')
    n_filmed = check_count('--gif_episodes', args.gif_episodes)
    experiment, predictor = reopen_run(args.run, args.gin_param, best=args.best)
    experiment = in_named_env(args, experiment, predictor)
    if experiment.env is None:
        raise UsageError(
            f'{args.run} has no environment to play in. Name one, as in --env CartPole-v1, or score it '
            'on recorded episodes with --data PATH.'
        )
    if args.gif is not None:
        from episodic_trainer.cli.gif import save_gif  # It imports Gymnasium, which --help can do without.

        save_gif(experiment, predictor, args.gif, args.seed, n_filmed)
    result = experiment.evaluate(predictor, args.seed, n_episodes)
    if args.json:
        print(json.dumps(result))
        return
    solved = f', {result["solved_rate"]:.0%} solved' if 'solved_rate' in result else ''
    print(
        f'Mean return {result["return_mean"]:.4g} over {n_episodes} episodes (standard deviation '
        f'{result["return_std"]:.3g}, from {result["return_min"]:.4g} to {result["return_max"]:.4g}){solved}.'
    )
    if args.gif is not None:
        print(f'The GIF is {args.gif}.')
