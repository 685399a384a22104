import episodic_trainer as et


def compile_kernels():
    """Has Numba compile or load the buffer's loops, so that no test counts the memory that this takes."""
    for exponent in (None, 1):
        buffer = et.UniformReplayBuffer(et.TensorSignature(()), 9, priority_exponent=exponent)
        buffer.add([0.0])
        info, _ = buffer.sample_with_info(2)
    buffer.update_priorities(info.key, et.importance_weights(info, 1))
