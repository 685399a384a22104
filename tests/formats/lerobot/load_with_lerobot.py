"""Saves all that `LeRobotDataset` reads from each folder, as `FOLDER.npz`. It needs lerobot 0.4 or newer."""

import sys

import numpy as np

if __name__ == '__main__':
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    for folder in sys.argv[1:]:
        dataset = LeRobotDataset('lab/sample', folder, video_backend='pyav')
        items = [dataset[index] for index in range(len(dataset))]
        arrays = {name: np.stack([np.asarray(item[name]) for item in items]) for name in items[0]}
        stats = {
            f'{name}:{key}': value for name, each in dataset.meta.stats.items() for key, value in each.items()
        }
        np.savez(f'{folder}.npz', **arrays, **stats)
