import episodic_trainer as et
from episodic_trainer.agents.deployed import Policy


def test_a_network_keeps_the_bounds_of_its_experiments_environment():
    et.load_config((), ["SupervisedTrainer.target = {'policy': @target_action}"])
    network = et.Experiment(env='Pendulum-v1', agent=et.RandomAgent()).build_network()
    space = Policy(network).action_space
    assert (space.low.tolist(), space.high.tolist()) == ([-2], [2])
