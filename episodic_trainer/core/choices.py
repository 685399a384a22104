"""What some options accept. They are here so that the command's help can list them with nothing installed."""

ENV_FORMS = (
    'a Gymnasium id (CartPole-v1, module:Id-v0), a function or class (my_env.py, my_env.py:make, '
    'module:make), an OpenSpiel game (tic_tac_toe) or a PettingZoo game (connect_four_v3)'
)
EXPORT_FORMATS = ('keras', 'saved_model', 'litert', 'onnx')
PRECISIONS = ('float32', 'int8')
WRITERS = ('minari', 'lerobot', 'tf_agents', 'tf_agents_transitions')
