"""Packaging. bin/environment.py reads the requirements from here, with no setuptools at hand."""

import runpy
from pathlib import Path

# Elsewhere LiteRT has no wheel, and the predictor falls back to TensorFlow.
HAS_LITERT = (
    '(sys_platform == "linux" and (platform_machine == "x86_64" or platform_machine == "aarch64"))'
    ' or (sys_platform == "darwin" and platform_machine == "arm64")'
    ' or (sys_platform == "win32" and platform_machine == "AMD64")'
)

REQUIREMENTS = [
    f'ai-edge-litert>=2.1,<2.5; {HAS_LITERT}',
    'charset-normalizer>=3.5',
    'cloudpickle>=3.0',
    'gin-config>=0.5,<0.6',
    'gymnasium>=1.3,<1.5',  # envs/gym_internals.py uses private parts.
    'google-crc32c>=1.7.1',
    'h5py>=3.11',
    'keras>=3.16,<3.17',
    'numba>=0.68,<0.69',  # support/compiled.py uses private options.
    'numpy>=2.0',
    'optree>=0.14',
    'protobuf>=6.31.1',
    'tensorflow>=2.21,<2.23',
    'tqdm>=4.66',
    'typing-extensions>=4.7',
]
PRETRAINED = ['huggingface-hub>=1.0', 'safetensors>=0.4']
FORMATS = [
    'av>=15',
    'lz4>=4.3.2',
    'msgpack>=1.0.5',
    'numcodecs>=0.13',
    'openpyxl>=3.1,<3.2',
    'pillow>=10.0',
    'pyarrow>=16.0',
]
CHECKS = [
    'hypothesis>=6.100',
    'import-linter>=2.18',
    'markdown-it-py>=3.0',
    'minari>=0.5.3',
    'mypy>=1.11',
    'psutil>=6.0',
    'pygame-ce>=2.5',
    'pytest>=8.0',
    'pytest-xdist>=3.5',
    'setuptools>=70.1',
    'tensorboard>=2.20',
    'types-tqdm',
]
# ruff also formats the signatures in the API reference.
DOCS = ['mkdocs>=1.6,<2', 'mkdocs-material>=9.7', 'mkdocstrings-python>=2.0', 'ruff>=0.14']
JAX = ['flatbuffers>=24.3', 'jax>=0.10,<0.11']  # support/forks.py uses a private part.
OPEN_SPIEL = ['open-spiel>=1.6']
ONNX = ['onnxruntime>=1.20', 'tf2onnx>=1.17']
OPTUNA = ['optuna>=4.0']
PETTINGZOO = ['pettingzoo>=1.28']
RAY = ['ray>=2.61,<2.62']  # parallel/ray_private.py uses private parts.
EXTRAS = {
    'docs': DOCS,
    'formats': FORMATS,
    'jax': JAX,
    'onnx': ONNX,
    'open_spiel': OPEN_SPIEL,
    'optuna': OPTUNA,
    'pettingzoo': PETTINGZOO,
    'pretrained': PRETRAINED,
    'ray': RAY,
    'bench': [
        *FORMATS,
        *JAX,
        *OPEN_SPIEL,
        *RAY,
        'box2d>=2.3.10',
        'cpprb>=11.0',
        'matplotlib>=3.8',
        'minari>=0.5.3',
        'psutil>=6.0',
    ],
    'test': FORMATS + JAX + ONNX + OPEN_SPIEL + OPTUNA + PETTINGZOO + PRETRAINED + RAY + DOCS + CHECKS,
}

if __name__ == '__main__':
    import setuptools

    readme = Path(__file__).with_name('README.md')
    setuptools.setup(
        name='episodic_trainer',
        version=runpy.run_path('episodic_trainer/version.py')['__version__'],
        description='Trains multi-head Keras networks on episodes from agents, files or your own code.',
        long_description=readme.read_text(encoding='utf-8') if readme.exists() else '',
        long_description_content_type='text/markdown',
        python_requires='>=3.11',
        packages=[*setuptools.find_packages(include=['episodic_trainer*']), 'episodic_trainer.configs'],
        package_dir={'episodic_trainer.configs': 'configs'},
        package_data={'': ['py.typed', '*.css', '*.js'], 'episodic_trainer.configs': ['**/*.gin']},
        install_requires=REQUIREMENTS,
        extras_require=EXTRAS,
        entry_points={'console_scripts': ['episodic-trainer = episodic_trainer.cli.main:program']},
    )
