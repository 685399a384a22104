"""The package's own networks and buffers have the roles that users' are held to."""

import episodic_trainer as et


def network(own: et.KerasNetwork) -> tuple[et.Learner, et.TrainsOnChunks, et.NormalizesInputs, et.Cloneable]:
    return own, own, own, own


def predictor(own: et.Predictor) -> et.Predicts:
    return own


def buffer(
    own: et.HierarchicalReplayBuffer | et.UniformReplayBuffer | et.ReplayService,
) -> tuple[et.ReplayStore, et.BucketedStore, et.PrioritizedStore, et.ScannableStore]:
    return own, own, own, own


def service(own: et.ReplayService) -> et.SharedStore:
    return own
