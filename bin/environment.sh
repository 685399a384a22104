# Sourced by the commands beside it, after they set $root (the checkout) and $extra (from setup.py).
# Sets $python to an interpreter that has those requirements, setting up .venv if none does, and puts
# the checkout on its path. The commands pass -P, which keeps the caller's folder off that path.
# With $is_program set, the arguments are those of episodic-trainer.

[ "${KERAS_BACKEND:-}" != jax ] || extra=$extra,jax

find_suitable_python() {
    active=${VIRTUAL_ENV:-${CONDA_PREFIX:-}}
    for python in ${active:+"$active/bin/python"} "$root/.venv/bin/python" python3 python; do
        "$python" "$root/bin/environment.py" check "$extra" </dev/null >/dev/null 2>&1 && return
    done
    return 1
}

find_recent_python() {
    for python in python3 python python3.11 python3.12 python3.13 python3.14 "$root/.venv/bin/python"; do
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' </dev/null >/dev/null 2>&1 && return
    done
    found=$(python3 --version 2>/dev/null) || found='no python3'
    echo "episodic_trainer needs Python 3.11 or newer, but PATH has $found. Install one and run this again." >&2
    exit 2
}

if ! find_suitable_python; then
    find_recent_python
    if [ -n "${is_program:-}" ]; then # Help, the version and mistakes in the flags need no set-up.
        status=0
        "$python" "$root/bin/environment.py" parse "$@" || status=$?
        [ $status = 3 ] || exit $status
    fi
    "$python" "$root/bin/environment.py" install "$extra" </dev/null >&2 || exit
    python=$root/.venv/bin/python
fi
export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}"
