"""Trains Keras networks from episodes. This is the whole public API; importing it loads no TensorFlow."""

import sys
from typing import Any

from episodic_trainer.agents.baselines import BalancingAgent, RandomAgent
from episodic_trainer.agents.choices import legal_actions
from episodic_trainer.agents.deployed import Policy
from episodic_trainer.agents.exploring import ExploringAgent
from episodic_trainer.agents.policy import PolicyAgent
from episodic_trainer.agents.search.beam import BeamAgent
from episodic_trainer.agents.search.best_first import BestFirstAgent, goal_terminated
from episodic_trainer.agents.search.gumbel import GumbelAgent
from episodic_trainer.agents.search.puct import PUCTAgent
from episodic_trainer.agents.search.search_tree import SearchTree
from episodic_trainer.agents.search.shooting import ShootingAgent
from episodic_trainer.agents.simulators.latent_model import LatentModel
from episodic_trainer.agents.simulators.learned_model import LearnedModel
from episodic_trainer.agents.simulators.model import EnvModel, Model, Outcome
from episodic_trainer.agents.symmetric import SymmetricAgent, SymmetricPredictor
from episodic_trainer.agents.walks import ReversedWalks
from episodic_trainer.collection.arena import play_arena
from episodic_trainer.collection.collector import InGroups
from episodic_trainer.collection.env_check import EnvReport, check_env
from episodic_trainer.collection.latent_reanalysis import LatentReanalysis
from episodic_trainer.collection.matches import play_match
from episodic_trainer.collection.play import decide, iter_episodes, play, search_tree, summarize
from episodic_trainer.collection.reanalysis import Reanalysis
from episodic_trainer.collection.vector import play_vector
from episodic_trainer.config.files import load_config
from episodic_trainer.core.batches import Batch, ReplaySample, SampleInfo
from episodic_trainer.core.episodes import Episode, Transition
from episodic_trainer.core.errors import DataError, DivergenceError, UsageError
from episodic_trainer.core.head_kinds import (
    ActionValueKind,
    BernoulliKind,
    CandidateKind,
    CategoricalKind,
    HeadKind,
    NormalKind,
    NormalMixtureKind,
    SampledKind,
    ValueKind,
)
from episodic_trainer.core.horizons import Horizons
from episodic_trainer.core.moments import RunningMoments
from episodic_trainer.core.protocols import (
    Agent,
    BucketedStore,
    Cloneable,
    Evaluates,
    Learner,
    MakesEpisodes,
    MakesPredictors,
    NormalizesInputs,
    Predicts,
    PrioritizedStore,
    ReplayStore,
    Request,
    ScannableStore,
    SharedStore,
    Situation,
    Stateful,
    Trains,
    TrainsOnChunks,
)
from episodic_trainer.core.signatures import NetworkSignature, TensorSignature
from episodic_trainer.envs.array_steps import Steps, StepsArrays
from episodic_trainer.envs.copies import copy_env
from episodic_trainer.envs.games.factories import in_a_row_env, open_spiel_env, pettingzoo_env
from episodic_trainer.envs.make import make_env, sokoban_from_files
from episodic_trainer.envs.python_env import python_env
from episodic_trainer.envs.sokoban.generator import generate_sokoban_level
from episodic_trainer.envs.sokoban.level_files import read_sokoban_levels
from episodic_trainer.envs.spaces import space_signature
from episodic_trainer.findings import diagnose
from episodic_trainer.formats.dataset import Dataset
from episodic_trainer.formats.read import open_dataset, read_episodes
from episodic_trainer.formats.summary import summarize_dataset
from episodic_trainer.formats.tfrecord_observer import (
    TFRecordObserver,
    read_records,
    read_signature,
    records_dataset,
)
from episodic_trainer.formats.write import write_episodes
from episodic_trainer.functions.array_maps import flip, negate, permute, rotate
from episodic_trainer.functions.array_returns import (
    discounted_returns,
    generalized_advantages,
    lambda_returns,
    n_step_returns,
    vtrace,
)
from episodic_trainer.functions.bootstrap import BootstrapTargets
from episodic_trainer.functions.chain import chain
from episodic_trainer.functions.ensembles import ensemble_statistics, mask_bootstrap, target_ensemble
from episodic_trainer.functions.hindsight import hindsight
from episodic_trainer.functions.implicit_q import ImplicitQLearning, implicit_q_extras
from episodic_trainer.functions.inputs import (
    input_action,
    input_agent_info,
    input_history,
    input_noise,
    input_numeric_observation,
    input_observation,
    input_state,
)
from episodic_trainer.functions.masks import (
    mask_action_taken,
    mask_has_next_observation,
    mask_legal_actions,
    mask_nonzero,
    mask_one,
    mask_solved,
    weight_full_search,
)
from episodic_trainer.functions.paths import target_occupancy, target_steps_to_go
from episodic_trainer.functions.q_learning import QLearning, q_learning_extras
from episodic_trainer.functions.returns import (
    target_action_return,
    target_advantage,
    target_lambda_return,
    target_n_step_return,
    target_return,
    target_return_and_action,
    weight_advantage,
)
from episodic_trainer.functions.rewrites import (
    RewardNormalizer,
    drop_failures,
    end_runaways,
    floor_rewards,
    replace_rewards,
    snap_actions,
)
from episodic_trainer.functions.symmetries import RandomSymmetry, Symmetry, add_symmetries, square_symmetries
from episodic_trainer.functions.targets import (
    target_action,
    target_action_histogram,
    target_action_part,
    target_agent_info,
    target_chunk,
    target_done,
    target_next_observation,
    target_observation_change,
    target_qualities,
    target_reward,
    target_solved,
    target_value,
)
from episodic_trainer.functions.transitions import (
    NStepTransition,
    SarsaTransition,
    bootstrap_extras,
    n_step_transitions,
    sarsa_transitions,
)
from episodic_trainer.functions.unrolls import unroll_extras
from episodic_trainer.functions.windows import flatten_sequences, windows
from episodic_trainer.inference.predictor import Predictor
from episodic_trainer.networks import gin_names as _keras_names
from episodic_trainer.networks.export.export_files import load_predictor
from episodic_trainer.networks.heads.action_values import ActionValues
from episodic_trainer.networks.heads.activations import (
    ActionCandidates,
    CategoricalValue,
    Gaussian,
    HeadActivation,
    Standardized,
)
from episodic_trainer.networks.heads.feature_head import FeatureHead
from episodic_trainer.networks.heads.flow import FlowMatching
from episodic_trainer.networks.heads.log_value import LogCategoricalValue
from episodic_trainer.networks.heads.mixture import GaussianMixture
from episodic_trainer.networks.heads.output_heads import make_inputs, make_output_heads
from episodic_trainer.networks.lazy_keras import own_layers as _layers
from episodic_trainer.networks.models.architectures import (
    convnet,
    ensemble,
    gated_mlp,
    mlp,
    recurrent,
    resnet,
)
from episodic_trainer.networks.models.entry_points import with_entry_points
from episodic_trainer.networks.models.keypoints import Keypoints
from episodic_trainer.networks.models.latent import latent_network, unrolled_loss
from episodic_trainer.networks.models.pretrained import pretrained_resnet
from episodic_trainer.networks.models.towers import towers
from episodic_trainer.networks.network import KerasNetwork
from episodic_trainer.parallel.worker import WorkerError
from episodic_trainer.rankings.results import SweepResults, read_sweep
from episodic_trainer.replay.buffer import HierarchicalReplayBuffer, UniformReplayBuffer
from episodic_trainer.replay.mixer import AdversarialSample, FixedRatio, Interleaved, Mixer, WholeBatches
from episodic_trainer.replay.priorities import LinearSchedule, importance_weights
from episodic_trainer.replay.row_queue import RowQueue
from episodic_trainer.replay.service.actor import ServiceGoneError
from episodic_trainer.replay.service.client import ReplayService
from episodic_trainer.replay.service.limiter import LimiterTimeoutError
from episodic_trainer.replay.sources import OfflineRows, Source, neutral_sample
from episodic_trainer.replay.streams import replay_dataset, replay_iterator
from episodic_trainer.reports import report_facts, write_report
from episodic_trainer.runs.callbacks import Callback, EarlyStopping
from episodic_trainer.runs.defaults.offline_defaults import offline_recipe
from episodic_trainer.runs.defaults.robot_defaults import robot_recipe
from episodic_trainer.runs.directions import DeclaresDirections
from episodic_trainer.runs.experiment import Experiment
from episodic_trainer.runs.from_env import bind_env_defaults
from episodic_trainer.runs.run import Run, Trainer
from episodic_trainer.runs.saved_policy import load_policy
from episodic_trainer.runs.saved_run import SavedAgent, load_network, saved_run_agent
from episodic_trainer.runs.schedules.agents import scheduled_agent
from episodic_trainer.runs.schedules.values import from_curriculum, from_schedule
from episodic_trainer.runs.self_rating import SelfRating
from episodic_trainer.runs.tensorboard import TensorBoard
from episodic_trainer.runs.warm_start import warm_start
from episodic_trainer.support.compression import CompressedEpisode
from episodic_trainer.support.old_paths import OldPathFinder as _OldPathFinder
from episodic_trainer.sweeps.sweep import Sweep
from episodic_trainer.trainers.demonstrations import Demonstrations, aquadem, sqil
from episodic_trainer.trainers.infer_signature import infer_signature
from episodic_trainer.trainers.supervised import SupervisedTrainer
from episodic_trainer.version import __version__ as __version__

__all__ = [
    'ActionCandidates',
    'ActionValueKind',
    'ActionValues',
    'AddMask',
    'AdversarialSample',
    'Agent',
    'BalancingAgent',
    'Batch',
    'BeamAgent',
    'BernoulliKind',
    'BestFirstAgent',
    'BootstrapTargets',
    'BucketedStore',
    'Callback',
    'CandidateKind',
    'CategoricalKind',
    'CategoricalValue',
    'Cloneable',
    'CompressedEpisode',
    'DataError',
    'Dataset',
    'DeclaresDirections',
    'Demonstrations',
    'DivergenceError',
    'EarlyStopping',
    'EnvModel',
    'EnvReport',
    'Episode',
    'Evaluates',
    'Experiment',
    'ExploringAgent',
    'FeatureHead',
    'FixedRatio',
    'FlowMatching',
    'Gaussian',
    'GaussianMixture',
    'GumbelAgent',
    'HeadActivation',
    'HeadKind',
    'HierarchicalReplayBuffer',
    'Horizons',
    'ImplicitQLearning',
    'InGroups',
    'Interleaved',
    'KerasNetwork',
    'Keypoints',
    'LatentModel',
    'LatentReanalysis',
    'LearnedModel',
    'Learner',
    'LimiterTimeoutError',
    'LinearSchedule',
    'LogCategoricalValue',
    'MakesEpisodes',
    'MakesPredictors',
    'Mixer',
    'Model',
    'NStepTransition',
    'NetworkSignature',
    'NormalKind',
    'NormalMixtureKind',
    'NormalizesInputs',
    'OfflineRows',
    'Outcome',
    'PUCTAgent',
    'Policy',
    'PolicyAgent',
    'Predictor',
    'Predicts',
    'PrioritizedStore',
    'QLearning',
    'RandomAgent',
    'RandomSymmetry',
    'Reanalysis',
    'ReplaySample',
    'ReplayService',
    'ReplayStore',
    'Request',
    'ReversedWalks',
    'RewardNormalizer',
    'RowQueue',
    'Run',
    'RunningMoments',
    'SampleInfo',
    'SampledKind',
    'SarsaTransition',
    'SavedAgent',
    'ScannableStore',
    'SearchTree',
    'SelfRating',
    'ServiceGoneError',
    'SharedStore',
    'ShootingAgent',
    'Situation',
    'Source',
    'Standardized',
    'Stateful',
    'Steps',
    'StepsArrays',
    'SupervisedTrainer',
    'Sweep',
    'SweepResults',
    'SymmetricAgent',
    'SymmetricPredictor',
    'Symmetry',
    'TFRecordObserver',
    'TensorBoard',
    'TensorSignature',
    'Trainer',
    'Trains',
    'TrainsOnChunks',
    'Transition',
    'UniformReplayBuffer',
    'UsageError',
    'ValueKind',
    'WholeBatches',
    'WorkerError',
    'add_symmetries',
    'aquadem',
    'bind_env_defaults',
    'bootstrap_extras',
    'chain',
    'check_env',
    'convnet',
    'copy_env',
    'decide',
    'diagnose',
    'discounted_returns',
    'drop_failures',
    'end_runaways',
    'ensemble',
    'ensemble_statistics',
    'flatten_sequences',
    'flip',
    'floor_rewards',
    'from_curriculum',
    'from_schedule',
    'gated_mlp',
    'generalized_advantages',
    'generate_sokoban_level',
    'goal_terminated',
    'hindsight',
    'implicit_q_extras',
    'importance_weights',
    'in_a_row_env',
    'infer_signature',
    'input_action',
    'input_agent_info',
    'input_history',
    'input_noise',
    'input_numeric_observation',
    'input_observation',
    'input_state',
    'iter_episodes',
    'lambda_returns',
    'latent_network',
    'legal_actions',
    'load_config',
    'load_network',
    'load_policy',
    'load_predictor',
    'make_env',
    'make_inputs',
    'make_output_heads',
    'mask_action_taken',
    'mask_bootstrap',
    'mask_has_next_observation',
    'mask_legal_actions',
    'mask_nonzero',
    'mask_one',
    'mask_solved',
    'mlp',
    'n_step_returns',
    'n_step_transitions',
    'negate',
    'neutral_sample',
    'offline_recipe',
    'open_dataset',
    'open_spiel_env',
    'permute',
    'pettingzoo_env',
    'play',
    'play_arena',
    'play_match',
    'play_vector',
    'pretrained_resnet',
    'python_env',
    'q_learning_extras',
    'read_episodes',
    'read_records',
    'read_signature',
    'read_sokoban_levels',
    'read_sweep',
    'records_dataset',
    'recurrent',
    'replace_rewards',
    'replay_dataset',
    'replay_iterator',
    'report_facts',
    'resnet',
    'robot_recipe',
    'rotate',
    'sarsa_transitions',
    'saved_run_agent',
    'scheduled_agent',
    'search_tree',
    'snap_actions',
    'sokoban_from_files',
    'space_signature',
    'sqil',
    'square_symmetries',
    'summarize',
    'summarize_dataset',
    'target_action',
    'target_action_histogram',
    'target_action_part',
    'target_action_return',
    'target_advantage',
    'target_agent_info',
    'target_chunk',
    'target_done',
    'target_ensemble',
    'target_lambda_return',
    'target_n_step_return',
    'target_next_observation',
    'target_observation_change',
    'target_occupancy',
    'target_qualities',
    'target_return',
    'target_return_and_action',
    'target_reward',
    'target_solved',
    'target_steps_to_go',
    'target_value',
    'towers',
    'unroll_extras',
    'unrolled_loss',
    'vtrace',
    'warm_start',
    'weight_advantage',
    'weight_full_search',
    'windows',
    'with_entry_points',
    'write_episodes',
    'write_report',
]

_keras_names.register_keras_names()
sys.meta_path.append(_OldPathFinder())


def __getattr__(name: str) -> Any:
    if name == 'AddMask':  # A Keras layer, whose definition needs TensorFlow.
        return _layers.AddMask
    raise AttributeError(f"module 'episodic_trainer' has no attribute '{name}'")
