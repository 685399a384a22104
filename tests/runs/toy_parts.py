"""A trainer and a network that cost nothing, for tests of the loop around them."""

import episodic_trainer as et


class Tally:
    """As a network, it counts its epochs. As a trainer, it has it count, and keeps the episodes."""

    def __init__(self):
        self.n_epochs, self.episodes = 0, []

    def predictor(self):
        return self.n_epochs

    def add_episode(self, episode):
        self.episodes.append(episode)

    def train_epoch(self, network):
        network.n_epochs += 1
        return {'loss': 1.0}

    def validate(self, network):
        return {}

    def statistics(self):
        return {}

    def get_state(self):
        return {'n_epochs': self.n_epochs}

    def set_state(self, state):
        self.n_epochs = state['n_epochs']


def toy_run(folder, collect_fn=None, **options):
    options = {'progress': False, 'tensorboard': False, 'checkpoint_share': 0} | options
    return et.Run(Tally(), Tally(), collect_fn, folder, **options)


def untimed(history):
    return [{name: value for name, value in line.items() if not name.startswith('time/')} for line in history]
