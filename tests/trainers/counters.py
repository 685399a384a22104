"""Hooks that count their calls. `fixtures/version_1.ckpt` is release 0.1's save of `used_trainer()`."""

import numpy as np

import episodic_trainer as et

SIGNATURE = et.NetworkSignature(et.TensorSignature((1,)), et.TensorSignature((1,)))
EPISODE = et.Episode.from_arrays(np.arange(4.0)[:, None], [0, 0, 0], [1.0, 2.0, 3.0], solved=True)


class Counter:
    """A hook that hands on its first argument."""

    def __init__(self, count=0):
        self.count = count

    def __call__(self, value, *_):
        self.count += 1
        return value

    def method(self, value, *_):
        return self(value)

    def get_state(self):
        return {'count': self.count}

    def set_state(self, state):
        self.count = state['count']


class Weight(Counter):
    def __call__(self, episode):
        return np.ones(len(super().__call__(episode)))


class Level(Counter):
    def __call__(self, episode):
        return super().__call__(episode).solved


def trainer_with_every_kind_of_hook(step):
    """Returns it and its counters, which start at `step`, `2 * step`, and so on."""
    kinds = dict.fromkeys(['bare', 'chained', 'nested', 'twice', 'method', 'chained method'], Counter)
    kinds |= {'weight': Weight, 'level': Level}
    hooks = {name: kind(step * number) for number, (name, kind) in enumerate(kinds.items(), 1)}
    nested = et.chain(hooks['nested'], hooks['chained method'].method)
    trainer = et.SupervisedTrainer(
        SIGNATURE,
        target=et.target_reward,
        weight=hooks['weight'],
        prepare=et.chain(hooks['chained'], nested, hooks['twice']),
        transform=hooks['bare'],
        batch_transform=hooks['method'].method,
        priority_fn=hooks['twice'],
        replay_buffer_sampling_hierarchy=[hooks['level']],
        seed=0,
    )
    return trainer, hooks


def used_trainer():
    trainer, _ = trainer_with_every_kind_of_hook(100)
    for _ in range(3):
        trainer.add_episode(EPISODE)
    return trainer
