"""Writes `samples/` with LeRobot's own recorder. Run it with lerobot 0.3.3 for v2.1, and 0.4.4 for v3.0.

    HF_HUB_OFFLINE=1 python make_samples.py

Every value is a function of its episode and step, which the tests compute again. A frame's colour is one too.
"""

import pathlib
import shutil

import numpy as np

LENGTHS = (5, 3, 6)
TASKS = ('Pick up the cube', 'Stell ihn in die Schüssel')
SIZES = {'top': (64, 96), 'wrist': (64, 64), 'side': (32, 48)}


def state(episode, step):
    return np.array([episode, step, 0.5 - step], np.float32)


def action(episode, step):
    return np.array([10 * episode + step, -step], np.float32)


def task(episode, step):
    return TASKS[episode == 1 or step > 3]


def picture(camera, episode, step):
    """Red tells the step, green the episode and blue the camera. The top quarter is black."""
    frame = np.zeros((*SIZES[camera], 3), np.uint8)
    frame[len(frame) // 4 :] = 30 + 40 * step, 50 + 70 * episode, 40 + 80 * list(SIZES).index(camera)
    return frame


def record(folder, cameras, has_rewards, **options):
    from lerobot.datasets.lerobot_dataset import CODEBASE_VERSION, LeRobotDataset

    features = {
        'observation.state': {'dtype': 'float32', 'shape': (3,), 'names': ['pan', 'lift', 'grip']},
        'action': {'dtype': 'float32', 'shape': (2,), 'names': ['pan', 'lift']},
    }
    for camera, dtype in cameras.items():
        shape, names = (*SIZES[camera], 3), ['height', 'width', 'channels']
        features[f'observation.images.{camera}'] = {'dtype': dtype, 'shape': shape, 'names': names}
    if has_rewards:
        scalars = {'next.reward': 'float32', 'next.done': 'bool', 'next.success': 'bool', 'operator': 'int64'}
        features |= {name: {'dtype': dtype, 'shape': (1,), 'names': None} for name, dtype in scalars.items()}
        features['observation.touch'] = {'dtype': 'float32', 'shape': (2, 3), 'names': None}
    shutil.rmtree(folder, ignore_errors=True)
    dataset = LeRobotDataset.create('lab/sample', 30, features, folder, robot_type='arm', **options)
    for episode, length in enumerate(LENGTHS):
        for step in range(length):
            frame = {'observation.state': state(episode, step), 'action': action(episode, step)}
            frame |= {f'observation.images.{camera}': picture(camera, episode, step) for camera in cameras}
            if has_rewards:
                frame['next.reward'] = np.array([episode + step / 4], np.float32)
                frame['next.done'] = np.array([step == length - 1 and episode != 1])
                frame['next.success'] = np.array([episode == 2 and step == 4])
                frame['operator'] = np.array([7 + episode])
                frame['observation.touch'] = np.arange(6, dtype=np.float32).reshape(2, 3) + step
            if CODEBASE_VERSION == 'v2.1':
                dataset.add_frame(frame, task(episode, step))
            else:
                dataset.add_frame(frame | {'task': task(episode, step)})
        dataset.save_episode()
    if CODEBASE_VERSION != 'v2.1':
        dataset.finalize()
    shutil.rmtree(folder / 'images', ignore_errors=True)  # The frames that are now in the tables.


if __name__ == '__main__':
    from lerobot.datasets.lerobot_dataset import CODEBASE_VERSION

    samples = pathlib.Path(__file__).parent / 'samples'
    if CODEBASE_VERSION == 'v2.1':
        record(samples / 'v21', {'top': 'video', 'side': 'image'}, True)
    else:
        record(samples / 'v30', {'top': 'video', 'wrist': 'video', 'side': 'image'}, True)
        record(samples / 'v30_h264', {'wrist': 'video'}, False, vcodec='h264')
