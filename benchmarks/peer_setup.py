"""Setting up the peers that run in processes of their own."""

import os
import pathlib
import subprocess
import venv

HERE = pathlib.Path(__file__).parent


def jax_python() -> str:
    """Returns the interpreter of JAX's environment, setting that up if it is missing or out of date."""
    if given := os.environ.get('JAX_PYTHON'):
        return given
    folder, requirements = HERE / '.peers' / 'jax', HERE / 'peers' / 'jax_requirements.txt'
    python, installed = folder / 'bin' / 'python', folder / requirements.name
    if not installed.exists() or installed.read_bytes() != requirements.read_bytes():
        print(f'Installing JAX in {folder}.', flush=True)
        venv.create(folder, clear=True, with_pip=True)
        subprocess.run([python, '-m', 'pip', 'install', '--quiet', '-r', requirements], check=True)
        installed.write_bytes(requirements.read_bytes())
    return str(python)
