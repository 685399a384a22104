"""Writes the files beside it with their owners' code. README.md says how to run it."""

import argparse
import importlib.util
import json
import pathlib
import pickle
import shutil
import sys
import tempfile
from unittest import mock

import numpy as np
import zarr

HERE = pathlib.Path(__file__).parent
LENGTHS = (3, 2, 4)


def numbers(episode, count, *shape):
    """Each value tells its episode, step and place. The tests work them out again."""
    places = np.arange(np.prod(shape, dtype=int)).reshape(shape) / 16
    return np.add.outer(10 * episode + np.arange(count), places).astype(np.float32)


def replay_buffer(store, create, **options):
    """Grows arrays an episode at a time, as Diffusion Policy's recorder does."""
    root = zarr.group(store, overwrite=True)
    data, meta = root.create_group('data'), root.create_group('meta')
    arrays = {
        'state': create(data, 'state', shape=(0, 3), chunks=(4, 2), dtype='f4', **options),
        'img': create(data, 'img', shape=(0, 2, 2, 3), chunks=(5, 2, 2, 3), dtype='u1'),
        'action': create(data, 'action', shape=(0, 2), chunks=(16, 2), dtype='f4'),
    }
    ends = create(meta, 'episode_ends', shape=(0,), chunks=(8,), dtype='i8')
    for i, n in enumerate(LENGTHS):
        arrays['state'].append(numbers(i, n, 3))
        arrays['img'].append((4 * numbers(i, n, 2, 2, 3)).astype(np.uint8))
        arrays['action'].append(-numbers(i, n, 2))
        ends.append(np.array([arrays['action'].shape[0]]))


def zarr_3():
    replay_buffer(HERE / 'v3.zarr', zarr.Group.create_array, compressors=zarr.codecs.BloscCodec())


def zarr_2():
    from numcodecs import Blosc

    options = {'compressor': Blosc('zstd', 5, Blosc.BITSHUFFLE), 'order': 'F'}
    replay_buffer(memory := zarr.MemoryStore(), zarr.Group.zeros, **options)
    with zarr.ZipStore(HERE / 'v2.zarr.zip', mode='w') as store:
        zarr.copy_store(memory, store)


def load(package, file, *absent):
    """Imports one file of a package. What it imports but does not use for writing need not be installed."""
    root = pathlib.Path(importlib.util.find_spec(package).submodule_search_locations[0])
    spec = importlib.util.spec_from_file_location('writer', root / file)
    module = importlib.util.module_from_spec(spec)
    sys.modules.update({name: mock.MagicMock(__version__='1.5.2') for name in absent})
    spec.loader.exec_module(module)
    return module


def imitation():
    import datasets  # noqa: F401  Before it could take the stand-in for PyTorch.

    torch = mock.MagicMock(Tensor=type('Tensor', (), {}))
    torch.utils.data.Dataset = type('Dataset', (), {})
    absent = [
        'gymnasium',
        'stable_baselines3',
        'stable_baselines3.common',
        'stable_baselines3.common.vec_env',
    ]
    sys.modules.update(
        {'torch': torch, 'torch.utils': torch.utils, **{name: mock.MagicMock() for name in absent}}
    )
    from imitation.data import serialize, types

    del sys.modules['torch'], sys.modules['torch.utils']
    plain = [
        (numbers(i, n + 1, 2, 2), -numbers(i, n, 2), np.array([{'tick': t} for t in range(n)]), i != 1)
        for i, n in enumerate(LENGTHS)
    ]
    rewarded = [types.TrajectoryWithRew(*each, numbers(i, LENGTHS[i])) for i, each in enumerate(plain)]
    serialize.save(HERE / 'imitation', rewarded)
    serialize.save(HERE / 'imitation_no_rewards', [types.Trajectory(*each) for each in plain])
    (HERE / 'imitation.pkl').write_bytes(pickle.dumps(rewarded))


class Simulator:
    """Stands for a robosuite task, whose state is the episode and the step."""

    def reset(self):
        pass

    def reset_to(self, state):
        self.episode, self.t = map(int, state['states'])
        rows = {'eef_pos': numbers(self.episode, 9, 3), 'image': numbers(self.episode, 9, 2, 2, 3)}
        return {'eef_pos': rows['eef_pos'][self.t], 'image': rows['image'][self.t].astype(np.uint8)}

    def step(self, action):
        return self.reset_to({'states': (self.episode, self.t + 1)}), None, None, None

    def get_reward(self):
        return 10.0 * self.episode + self.t - 1

    def is_success(self):
        return {'task': self.episode != 1}

    def serialize(self):
        return {'env_name': 'Lift', 'type': 1, 'env_kwargs': {'robots': ['Panda']}}


def robomimic():
    import h5py

    suite = ['', '.controllers', '.controllers.composite.composite_controller', '.wrappers']
    collect = load('robosuite', 'scripts/collect_human_demonstrations.py', *(f'robosuite{m}' for m in suite))
    with tempfile.TemporaryDirectory() as folder:
        for i, n in enumerate(LENGTHS):
            (episode := pathlib.Path(folder, f'ep_{i}')).mkdir()
            (episode / 'model.xml').write_text('<mujoco/>')
            steps = {
                'states': [(i, t) for t in range(n + 1)],
                'action_infos': [{'actions': a} for a in -numbers(i, n, 2)],
            }
            np.savez(episode / 'state_0.npz', **steps, env='Lift', successful=True)
        with mock.patch('os.listdir', return_value=[f'ep_{i}' for i in range(len(LENGTHS))]):
            collect.gather_demonstrations_as_hdf5(folder, folder, json.dumps({'env_name': 'Lift'}))
        shutil.copy(f'{folder}/demo.hdf5', HERE / 'robosuite.hdf5')
        with h5py.File(f'{folder}/demo.hdf5', 'a') as file:
            file['data'].attrs['env_args'] = json.dumps(Simulator().serialize())
        unused = ['obs_utils', 'env_utils', 'torch_utils']
        absent = ['torch', 'robomimic.config', 'robomimic.algo', *(f'robomimic.utils.{m}' for m in unused)]
        extract = load('robomimic', 'scripts/dataset_states_to_obs.py', *absent)
        extract.EnvBase = Simulator
        extract.EnvUtils.create_env_for_data_processing.return_value = Simulator()
        unset = 'camera_names camera_height camera_width shaped n '
        unset += 'copy_rewards copy_dones compress exclude_next_obs'
        path = str(HERE.absolute() / 'robomimic.hdf5')
        arguments = {'dataset': f'{folder}/demo.hdf5', 'output_name': path, 'done_mode': 0}
        extract.dataset_states_to_obs(argparse.Namespace(**arguments, **dict.fromkeys(unset.split())))
    extract.FileUtils.create_hdf5_filter_key(path, ['demo_1', 'demo_3'], 'train')
    extract.FileUtils.create_hdf5_filter_key(path, ['demo_2'], 'valid')


if __name__ == '__main__':
    for make in [zarr_3] if zarr.__version__.startswith('3') else [zarr_2, imitation, robomimic]:
        make()
