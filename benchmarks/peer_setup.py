"""Setting up the peers that run in processes of their own."""

import os
import pathlib
import subprocess
import venv

HERE = pathlib.Path(__file__).parent


def peer_python(name: str) -> str:
    """Returns the interpreter for 'jax', 'sb3' or 'd3rlpy', setting up its environment if need be."""
    if given := os.environ.get(f'{name.upper()}_PYTHON'):
        return given
    folder, requirements = HERE / '.peers' / name, HERE / 'peers' / f'{name}_requirements.txt'
    python, installed = folder / 'bin' / 'python', folder / requirements.name
    if not installed.exists() or installed.read_bytes() != requirements.read_bytes():
        print(f'Installing {requirements.name} in {folder}.', flush=True)
        venv.create(folder, clear=True, with_pip=True)
        subprocess.run([python, '-m', 'pip', 'install', '--quiet', '-r', requirements], check=True)
        installed.write_bytes(requirements.read_bytes())
    return str(python)
