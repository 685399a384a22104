from episodic_trainer.formats.read import read_episodes


def plain(path, **options):
    steps = [(e.observations(), e.transition_batch, e.terminated) for e in read_episodes(path, **options)]
    return [(seen.tolist(), each.action.tolist(), each.reward.tolist(), ended) for seen, each, ended in steps]


def first_steps(path, **options):
    return next(read_episodes(path, **options)).transition_batch
